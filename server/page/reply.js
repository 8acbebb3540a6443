// One reply, from its request to its end.
//
// After a reload, a restart or a lost connection the same request is sent again. The server then replays what it had
// written and goes on, so the stream is compared with the text that we have, and only what is new is added.
import { ApiError, call, chunks } from "./api.js";
import { ancestorsOf, changed, chats, continueFromText, hasReply, saveTurn } from "./chats.js";
import { messagesOf } from "./messages.js";
import { speedOf } from "./requests.js";
import { pause, refresh, server, sleep } from "./status.js";
import { newId } from "./store.js";

const SAVE_MS = 500;
const RETRY_MS = 1000;
const CANCEL_PATIENCE_MS = 5000;
// Of attempts in a row that a server which answers /status gives no chunk.
const MOST_FRUITLESS = 3;
const MOST_ATTEMPTS_KEPT = 8;
const PARTS = { reasoning: "reasoning_content", answer: "content" };

// Whether the server has heard. A 404 means that it has no such request.
async function cancel(id) {
  const options = { method: "POST", body: JSON.stringify({ id }), signal: AbortSignal.timeout(CANCEL_PATIENCE_MS) };
  return call("v1/cancel", options).then(() => true, (error) => error.status === 404);
}

// Failures that say nothing against the request.
function isPassing(error) {
  return !(error instanceof ApiError) || error.code === "shutting_down" || [401, 408, 502, 503, 504].includes(error.status);
}

function markDrafted({ text, drafted }, length) {
  const last = drafted.at(-1);
  if (last?.[1] === text.length) last[1] += length;
  else drafted.push([text.length, text.length + length]);
}

export class Reply {
  // Whether a request is open.
  isConnected = false;
  // How much of each part this attempt has given.
  #heard = { reasoning: 0, answer: 0 };
  #connection = new AbortController();
  #isReleased = false;
  #saveTimer = null;

  constructor(turn) {
    this.turn = turn;
  }

  // The share of the text on the page that the server has given again.
  get caughtUp() {
    const { reasoning, answer } = this.turn;
    return hasReply(this.turn) ? (this.#heard.reasoning + this.#heard.answer) / (reasoning.text + answer.text).length : 1;
  }

  async run() {
    if (this.#isWanted()) await this.#follow();
    if (!this.#isReleased && this.turn.state === "stopping") await this.#cancelAll();
    if (this.#isReleased) return;
    this.save();
    // The figures of a reply are complete only once the server has closed it.
    sleep(RETRY_MS / 4).then(refresh);
  }

  stop() {
    this.turn.state = "stopping";
    this.save();
    // Until the headers come there may be nothing to cancel yet, and leaving then would have the prompt read on.
    if (this.isConnected) this.#connection.abort();
    else cancel(this.turn.id);
  }

  // For a server that has lost the reply: it reads our text as a prompt, which is much faster than writing it again.
  skipAhead() {
    continueFromText(this.turn);
    this.save();
    this.#connection.abort();
  }

  // Another tab has taken it over.
  release() {
    this.#isReleased = true;
    clearTimeout(this.#saveTimer);
    this.#connection.abort();
  }

  save() {
    clearTimeout(this.#saveTimer);
    this.#saveTimer = null;
    if (!this.#isReleased) saveTurn(this.turn);
  }

  #isWanted() {
    return !this.#isReleased && this.turn.state === "running";
  }

  async #follow() {
    for (let fruitless = 0; this.#isWanted(); ) {
      if (!(await this.#isServerReady())) {
        await pause();
        continue;
      }
      if (!this.#isWanted()) return;
      try {
        await this.#attempt();
      } catch (error) {
        fruitless = this.isConnected ? 0 : fruitless + 1;
        if (this.#isWanted()) this.#judge(error, fruitless);
      }
      this.isConnected = false;
      this.#connection.abort();
      if (!this.#isWanted()) return;
      this.save();
      await sleep(RETRY_MS);
    }
  }

  // The server remembers a reply only once that has ended. Asking sooner would have all of it written again.
  async #isServerReady() {
    const status = await refresh();
    if (!status) return false;
    const writing = status.running.filter(({ id, prompt }) => this.turn.attempts.includes(id) && !prompt);
    // A proxy may keep the old connection open.
    for (const { id, client_left: hasLeft } of writing) if (!hasLeft) await cancel(id);
    return writing.length === 0;
  }

  #judge(error, fruitless) {
    if (error.code === "cancelled") {
      this.turn.state = "stopped";
    } else if (!isPassing(error) || fruitless >= MOST_FRUITLESS) {
      this.turn.state = "failed";
      this.turn.error = { message: error.message, code: error.code };
    }
  }

  async #body() {
    const { options, start, reasoning, answer } = this.turn;
    const { system, ...fields } = options;
    const messages = await messagesOf(system, ancestorsOf(this.turn), this.turn);
    if (start) {
      const thoughts = reasoning.text.slice(0, start.reasoning) || undefined;
      messages.push({ role: "assistant", content: answer.text.slice(0, start.answer), reasoning_content: thoughts });
      fields.continue_final_message = true;
    }
    return JSON.stringify({ messages, ...fields, stream: true, stream_options: { include_usage: true, include_drafted: true } });
  }

  async #attempt() {
    const { turn } = this;
    this.#connection = new AbortController();
    this.#heard = { reasoning: 0, answer: 0, ...turn.start };
    // All attempts have the turn's id as their name, so that one whose id never reached us can be cancelled too.
    const headers = { "content-type": "application/json", "x-request-id": turn.id };
    const request = { method: "POST", headers, body: await this.#body(), signal: this.#connection.signal };
    const response = await call("v1/chat/completions", request);
    const id = response.headers.get("x-deltafin-id");
    turn.attempts = [...turn.attempts, id].slice(-MOST_ATTEMPTS_KEPT);
    this.isConnected = true;
    this.save();
    if (!this.#isWanted()) return;
    for await (const chunk of chunks(response)) {
      if (!this.#isWanted()) return;
      this.#take(chunk);
    }
    if (this.caughtUp < 1) this.#diverge();
    turn.state = "done";
  }

  #take({ choices: [choice], usage }) {
    const { turn } = this;
    if (usage) {
      turn.figures.prompt = usage.prompt_tokens;
      turn.figures.reused ??= usage.prompt_tokens_details.cached_tokens;
      turn.figures.tokens = usage.completion_tokens;
      if (turn.finish === "length" && usage.total_tokens >= server.last.model.context_length) turn.finish = "context";
    }
    if (!choice) return;
    turn.finish = choice.finish_detail ?? choice.finish_reason;
    for (const [name, field] of Object.entries(PARTS)) {
      if (choice.delta[field]) this.#add(name, choice.delta[field], choice.drafted);
    }
    this.#saveTimer ??= setTimeout(() => this.save(), SAVE_MS);
    changed();
  }

  #add(name, piece, isDrafted) {
    const part = this.turn[name];
    const known = part.text.slice(this.#heard[name], this.#heard[name] + piece.length);
    const skipsReasoning = name === "answer" && this.#heard.reasoning < this.turn.reasoning.text.length;
    if (skipsReasoning || !piece.startsWith(known)) this.#diverge();
    const fresh = piece.slice(part.text.length - this.#heard[name]);
    if (fresh && isDrafted) markDrafted(part, fresh.length);
    part.text += fresh;
    this.#heard[name] += piece.length;
  }

  // The server came back with another model or other settings. What we had becomes a version of its own.
  #diverge() {
    const { turn } = this;
    saveTurn({ ...structuredClone(turn), id: newId(), created: turn.created - 1, state: "stopped", attempts: [] });
    for (const [name, length] of Object.entries(this.#heard)) {
      turn[name].text = turn[name].text.slice(0, length);
      turn[name].drafted = turn[name].drafted.filter(([, end]) => end <= length);
    }
  }

  // It is stopped only when the server says so, which may take a layer's time, or the server's return.
  async #cancelAll() {
    const { turn } = this;
    while (!this.#isReleased) {
      // By id too, as a proxy may have replaced the name.
      const wereHeard = await Promise.all([turn.id, ...turn.attempts].map(cancel));
      if (wereHeard.every(Boolean)) break;
      await pause();
    }
    while (!this.#isReleased && chats.has(turn.chat)) {
      const status = await refresh();
      if (!status?.running.some(({ id }) => turn.attempts.includes(id))) break;
      await pause();
    }
    if (!this.#isReleased) turn.state = "stopped";
  }
}

// Copies the server's figures for a turn's newest attempt. Gives whether any has changed.
export function measure(turn, status) {
  const id = turn.attempts.at(-1);
  const running = status.running.find((request) => request.id === id);
  const ended = status.requests.find((request) => request.id === id && request.completion_tokens > 0);
  const request = running ?? ended;
  if (!id || !request) return false;
  const { figures } = turn;
  const before = JSON.stringify(figures);
  figures.prompt = request.prompt_tokens;
  // The first attempt's, as a later one reuses what that one read.
  figures.reused ??= request.cached_tokens;
  figures.tokens = request.completion_tokens;
  figures.replayed = request.replayed_tokens;
  figures.speed = (running ? running.tokens_per_second : speedOf(ended)) ?? figures.speed;
  return JSON.stringify(figures) !== before;
}

// An earlier attempt that a proxy holds open is of use while it reads the prompt. After that it writes for nobody.
export function cancelLeftovers(turn, status) {
  const earlier = turn.attempts.slice(0, -1);
  for (const { id, prompt } of status.running) if (earlier.includes(id) && !prompt) cancel(id);
}
