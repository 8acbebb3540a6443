// The table of recent requests. A row is built once, so its text can be selected.
import { byId, count, duration, element, number, setChildren, words } from "./show.js";
import { onStatus } from "./status.js";

const KINDS = ["chat", "responses", "messages", "infill"];
const labels = Array.from(document.querySelectorAll("#recent th"), (heading) => heading.textContent);
let rows = new Map();

// Replayed tokens took no time, and the first of the others came with the prompt's pass.
export function speedOf(request) {
  const written = request.completion_tokens - request.replayed_tokens - 1;
  return written > 0 && request.decode_seconds > 0 ? written / request.decode_seconds : null;
}

function row(request) {
  const counts = [request.prompt_tokens, request.cached_tokens, request.completion_tokens, request.replayed_tokens];
  const texts = [
    new Date(1000 * request.time).toLocaleTimeString(),
    KINDS.find((kind) => request.route.includes(kind)) ?? "completion",
    words(request.finish ?? `${request.status} ${request.code ?? "refused"}`) + (request.memo ? ", from the memo" : ""),
    ...counts.map((value) => (value === undefined ? "–" : count(value))),
    duration(request.queued_seconds),
    duration(request.first_token_seconds),
    number(speedOf(request)),
    request.drafted > 0 ? `${request.accepted} of ${request.drafted}` : "–",
  ];
  const cells = texts.map((text) => element("td", "", text));
  // A narrow screen shows these in place of the headings.
  cells.forEach((cell, index) => (cell.dataset.label = labels[index]));
  return element("tr", "", ...cells);
}

onStatus((status) => {
  if (!status) return;
  const next = new Map();
  for (const request of status.requests.toReversed()) {
    let key = JSON.stringify(request);
    // Refusals have no id, so two can be alike.
    while (next.has(key)) key += "+";
    next.set(key, rows.get(key) ?? row(request));
  }
  rows = next;
  setChildren(byId("requests"), [...rows.values()].reverse());
});
