// The live figures, from /status.
import { call, isLocked } from "./api.js";
import { bar, byId, duration, element, number, percent, segments, size, sum, words } from "./show.js";

const POLL_MS = 500;
const MOST_LISTED = 8;
const STAGES = "attention routing dense experts head commit waiting_for_experts waiting_for_trunk drafting_and_other";
const PARTS = "trunk trunk_ring working expert_cache saved_prefixes experts";
const PLACES = { gpu: "GPU", memory: "Memory", drives: "Read from drives when needed" };

export function activity({ prompt, prompt_tokens: promptTokens, completion_tokens: tokens, client_left: hasLeft }) {
  if (!prompt) return `Writing a reply: ${tokens} tokens so far.`;
  const { done, layer, layers, seconds_left: left } = prompt;
  const estimate = left === null ? "" : `, about ${duration(left)} left`;
  const why = hasLeft ? " Its client has left, so it goes last." : "";
  return `Reading a prompt of ${promptTokens} tokens: ${percent(done, 1)}, layer ${layer} of ${layers}${estimate}.${why}`;
}

function showRunning(running) {
  const lines = running.slice(0, MOST_LISTED).map(activity);
  if (running.length > MOST_LISTED) lines.push(`And ${running.length - MOST_LISTED} more.`);
  byId("activity").replaceChildren(...(lines.length > 0 ? lines : ["Idle."]).map((line) => element("li", "", line)));
  const reading = running.filter(({ prompt }) => prompt);
  const read = sum(reading.map(({ prompt }) => prompt.done)) / reading.length;
  byId("progress").value = reading.length > 0 ? read : Math.sign(running.length);
}

function showModel({ id, stand_in: isStandIn, spine, context_length: context, processors }) {
  byId("model").textContent = `${id} on ${processors}, with ${context.toLocaleString("en")} tokens of context`;
  const caveats = [
    isStandIn && "This is k3-mini, a tiny stand-in, not Kimi K3. It knows only small talk and a little Python.",
    spine !== "bf16" && `The trunk is rounded to ${spine}, so the output is not exactly the released model’s.`,
  ];
  const text = caveats.filter(Boolean).join(" ");
  Object.assign(byId("caveat"), { textContent: text, hidden: !text });
}

function showNow(status) {
  const { running, queue, totals, passes } = status;
  const decoded = passes.filter((pass) => pass.phase === "decode");
  showRunning(running);
  byId("running").textContent = `${queue.running_requests} of ${queue.parallel}`;
  byId("speed").textContent = number(sum(decoded.map((pass) => pass.kept)) / sum(decoded.map((pass) => pass.seconds)));
  byId("waiting").textContent = `${queue.waiting} of ${queue.places}`;
  byId("hits").textContent = percent(totals.cache_hits, totals.experts_needed);
  byId("accepted").textContent = percent(totals.accepted, totals.drafted);
}

function showDrives({ drives, uptime }, earlier) {
  const show = ({ path, bytes_read: bytes, ceiling }, index) => {
    const rate = (bytes - earlier.drives[index]?.bytes_read) / (uptime - earlier.uptime) || 0;
    const best = Math.max(rate, ceiling);
    const name = `Drive ${index}: ${path.length > 24 ? `…/${path.split("/").at(-1)}` : path}`;
    const figure = `${number(Math.max(0, rate) / 1e9)} of ${number(best / 1e9)} GB/s`;
    return Object.assign(bar(name, figure, [["", rate, 0]], best), { title: path });
  };
  byId("drives").replaceChildren(...drives.map(show));
}

function showMemory(memory) {
  const bars = Object.entries(PLACES).flatMap(([name, label]) => {
    const here = memory.filter(({ place }) => place === name);
    const parts = here.map(({ part, bytes }) => [words(part), bytes, PARTS.split(" ").indexOf(part)]);
    const whole = sum(here.map(({ bytes }) => bytes));
    return whole > 0 ? [bar(label, size(whole), parts, whole, size)] : [];
  });
  byId("memory").replaceChildren(...bars);
}

function showPasses(passes) {
  if (passes.length === 0) return byId("passes").replaceChildren(element("p", "quiet", "No pass has run yet."));
  const stages = (some) =>
    STAGES.split(" ").map((stage, shade) => [words(stage), sum(some.map((pass) => pass.stages[stage])), shade]);
  const [whole, longest] = [sum, (all) => Math.max(...all)].map((fold) => fold(passes.map((pass) => pass.seconds)));
  const column = (pass) => {
    const shared = pass.requests > 1 ? ` for ${pass.requests} requests` : "";
    const title = `${pass.phase}: ${pass.kept} of ${pass.rows} rows kept${shared}, ${duration(pass.seconds)}`;
    return Object.assign(element("div", "", ...segments(stages([pass]), longest, "height")), { title });
  };
  const parts = stages(passes).filter(([, seconds]) => seconds >= whole / 200);
  byId("passes").replaceChildren(
    element("div", "columns", ...passes.map(column)),
    bar(`${passes.length} passes`, duration(whole), parts, whole, (seconds) => percent(seconds, whole)),
  );
}

function showRequests(requests) {
  const cells = (request) => [
    new Date(1000 * request.time).toLocaleTimeString(),
    request.route.includes("chat") ? "chat" : "completion",
    words(request.finish ?? `${request.status} ${request.code ?? "refused"}`) + (request.memo ? ", from the memo" : ""),
    ...[request.prompt_tokens, request.cached_tokens, request.completion_tokens].map((count) => String(count ?? "–")),
    duration(request.queued_seconds),
    duration(request.first_token_seconds),
    number((request.completion_tokens - 1) / request.decode_seconds),
    request.drafted > 0 ? `${request.accepted} of ${request.drafted}` : "–",
  ];
  const row = (request) => element("tr", "", ...cells(request).map((text) => element("td", "", text)));
  byId("requests").replaceChildren(...requests.map(row));
}

// Runs for as long as the page, and tells `heard` of each status.
export async function watch(heard) {
  for (let earlier; ; await new Promise((resolve) => setTimeout(resolve, POLL_MS))) {
    if (document.hidden || isLocked()) continue;
    const asked = call("status", { signal: AbortSignal.timeout(10_000) });
    const status = await asked.then((response) => response.json()).catch(() => null);
    byId("offline").hidden = status !== null || isLocked();
    if (status === null) continue;
    showModel(status.model);
    showNow(status);
    showDrives(status, earlier ?? status);
    showMemory(status.memory);
    showPasses(status.passes);
    showRequests(status.requests);
    heard(status);
    earlier = status;
  }
}
