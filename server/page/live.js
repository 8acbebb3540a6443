// The dashboard's live figures.
import { bar, byId, count, duration, element, number, percent, rebuild, segments } from "./show.js";
import { setNotice, setText, size, sum, words } from "./show.js";
import { onStatus, server } from "./status.js";

const MOST_LISTED = 8;
const STAGES = "attention routing dense experts head commit waiting_for_experts waiting_for_trunk drafting_and_other";
const PARTS = "trunk trunk_ring working expert_cache saved_prefixes experts";
const PLACES = { gpu: "GPU", memory: "Memory", drives: "Read from drives when needed" };

export function activity({ prompt, prompt_tokens: promptTokens, completion_tokens: tokens, client_left: hasLeft }) {
  if (!prompt) return `Writing a reply: ${count(tokens)} tokens so far.`;
  const { done, layer, layers, seconds_left: left } = prompt;
  const estimate = left === null ? "" : `, about ${duration(left)} left`;
  const why = hasLeft ? " Its client has left, and it is read on for a retry." : "";
  return `Reading a prompt of ${count(promptTokens)} tokens: ${percent(done, 1)}, layer ${layer} of ${layers}${estimate}.${why}`;
}

function showActivity(lines) {
  rebuild(byId("activity"), lines, () => lines.map((line) => element("li", "", line)));
}

function showRunning(running) {
  const lines = running.slice(0, MOST_LISTED).map(activity);
  if (running.length > MOST_LISTED) lines.push(`And ${running.length - MOST_LISTED} more.`);
  showActivity(lines.length > 0 ? lines : ["Idle."]);
  const reading = running.filter(({ prompt }) => prompt);
  const read = sum(reading.map(({ prompt }) => prompt.done)) / reading.length;
  byId("progress").value = reading.length > 0 ? read : Math.sign(running.length);
}

function showModel({ id, stand_in: isStandIn, spine, context_length: context, processors }) {
  setText(byId("model"), `${id} on ${processors}, with ${count(context)} tokens of context`);
  const caveats = [
    isStandIn && "This is k3-mini, a tiny stand-in, not Kimi K3. It knows only small talk and a little Python.",
    spine !== "bf16" && `The trunk is rounded to ${spine}, so the output is not exactly the released model’s.`,
  ];
  setNotice(byId("caveat"), caveats.filter(Boolean).join(" "));
}

function showNow(status) {
  const { running, queue, totals, passes } = status;
  const decoded = passes.filter((pass) => pass.phase === "decode");
  showRunning(running);
  setText(byId("running"), `${queue.running_requests} of ${queue.parallel}`);
  setText(byId("speed"), number(sum(decoded.map((pass) => pass.kept)) / sum(decoded.map((pass) => pass.seconds))));
  setText(byId("waiting"), `${queue.waiting} of ${queue.places}`);
  setText(byId("hits"), percent(totals.cache_hits, totals.experts_needed));
  setText(byId("accepted"), percent(totals.accepted, totals.drafted));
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
  rebuild(byId("memory"), memory, () => bars);
}

function passCharts(passes) {
  if (passes.length === 0) return [element("p", "quiet", "No pass has run yet.")];
  const stages = (some) =>
    STAGES.split(" ").map((stage, shade) => [words(stage), sum(some.map((pass) => pass.stages[stage])), shade]);
  const whole = sum(passes.map((pass) => pass.seconds));
  const longest = Math.max(...passes.map((pass) => pass.seconds));
  const column = (pass) => {
    const shared = pass.requests > 1 ? ` for ${pass.requests} requests` : "";
    const title = `${pass.phase}: ${pass.kept} of ${pass.rows} rows kept${shared}, ${duration(pass.seconds)}`;
    return Object.assign(element("div", "", ...segments(stages([pass]), longest, "height")), { title });
  };
  const parts = stages(passes).filter(([, seconds]) => seconds >= whole / 200);
  return [
    element("div", "columns", ...passes.map(column)),
    bar(`${passes.length} passes`, duration(whole), parts, whole, (seconds) => percent(seconds, whole)),
  ];
}

// Figures from before would make a dead server look busy.
function showSilence() {
  showActivity([server.isLocked ? "Waiting for the key." : "Not answering."]);
  byId("progress").value = 0;
  for (const figure of document.querySelectorAll(".figures dd")) setText(figure, "–");
  byId("drives").replaceChildren();
}

let earlier = null;
onStatus((status) => {
  setNotice(byId("offline"), server.problem);
  document.body.classList.toggle("silent", status === null);
  if (status === null) {
    showSilence();
  } else {
    showModel(status.model);
    showNow(status);
    showDrives(status, earlier ?? status);
    showMemory(status.memory);
    rebuild(byId("passes"), status.passes, () => passCharts(status.passes));
  }
  earlier = status;
});
