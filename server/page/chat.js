// The chat box.
import { call, chunks } from "./api.js";
import { activity, watch } from "./live.js";
import { byId, element } from "./show.js";

const [turns, message] = [byId("turns"), byId("message")];
let history = [];
// The reply under way: its id, once the server has given it one, and how to stop it.
let pending = null;

function setPending(reply) {
  pending = reply;
  if (!reply && document.activeElement === byId("stop")) message.focus();
  byId("send").disabled = reply !== null;
  byId("stop").disabled = reply === null;
  byId("why").textContent = reply ? "Sending…" : "";
  turns.ariaBusy = String(reply !== null);
}

// Follows the end of the conversation, unless the reader has scrolled up.
function append(parent, ...children) {
  const follows = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
  parent.append(...children);
  if (follows) turns.scrollTop = turns.scrollHeight;
}

async function stream(messages, thoughts, answer) {
  const body = {
    messages,
    reasoning_effort: byId("effort").value || null,
    stream: true,
    stream_options: { include_drafted: true },
  };
  const response = await call("v1/chat/completions", { method: "POST", body: JSON.stringify(body), signal: pending.signal });
  let finish;
  for await (const { id, choices: [choice] } of chunks(response)) {
    const { delta, drafted } = choice;
    const piece = (text) => (drafted ? element("span", "drafted", text) : text);
    pending.id = id;
    finish = choice.finish_reason;
    if (delta.reasoning_content) {
      thoughts.parentElement.hidden = false;
      append(thoughts, piece(delta.reasoning_content));
    }
    if (delta.content) append(answer, piece(delta.content));
  }
  return finish;
}

async function send() {
  const [content, conversation, stopper] = [message.value, history, new AbortController()];
  const [thoughts, answer] = [element("div", ""), element("div", "answer")];
  const reasoning = element("details", "", element("summary", "", "Reasoning"), thoughts);
  const reply = element("div", "turn", Object.assign(reasoning, { open: true, hidden: true }), answer);
  turns.append(element("div", "turn user", content), reply);
  turns.scrollTop = turns.scrollHeight;
  message.value = "";
  const stop = () => {
    // Only leaving would have the server read on, for a retry.
    if (pending.id) call("v1/cancel", { method: "POST", body: JSON.stringify({ id: pending.id }) }).catch(() => {});
    stopper.abort();
  };
  setPending({ signal: stopper.signal, stop });
  try {
    const finish = await stream([...conversation, { role: "user", content }], thoughts, answer);
    if (finish === "length") append(reply, element("p", "quiet", "The reply reached the limit on its length."));
  } catch (error) {
    const wasStopped = stopper.signal.aborted;
    append(reply, wasStopped ? element("p", "quiet", "Stopped.") : element("p", "failure", `Failed: ${error.message}`));
  }
  if (reply.querySelector(".answer:not(:empty), details:not([hidden])")) {
    const said = { content: answer.textContent, reasoning_content: thoughts.textContent || null };
    conversation.push({ role: "user", content }, { role: "assistant", ...said });
  } else if (conversation === history) {
    message.value ||= content;
  }
  setPending(null);
}

byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  message.focus();
  if (!pending && message.value.trim()) send();
});
message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("ask").requestSubmit();
});
document.addEventListener("keydown", (event) => event.key === "Escape" && pending?.stop());
byId("stop").addEventListener("click", () => pending?.stop());
byId("reset").addEventListener("click", () => {
  pending?.stop();
  history = [];
  turns.replaceChildren();
  message.focus();
});

watch(({ running, queue }) => {
  if (!pending?.id) return;
  const own = running.find(({ id }) => id === pending.id);
  if (own) {
    const others = running.length > 1 ? ` It shares the model with ${running.length - 1} more.` : "";
    byId("why").textContent = activity(own) + others;
  } else if (queue.waiting > 0) {
    byId("why").textContent = `In the queue, with ${queue.waiting} waiting in all and ${queue.running_requests} running.`;
  }
});
