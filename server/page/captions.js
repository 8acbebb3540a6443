// What is said under a reply: how it stands, and its figures.
import { hasReply, isLeaf, versionsOf } from "./chats.js";
import { activity } from "./live.js";
import { replyTo } from "./replies.js";
import { count, duration, number, percent } from "./show.js";
import { server } from "./status.js";

const ENDINGS = {
  length: "The reply reached the limit on its length.",
  repetition: "The reply was cut short, as it kept repeating itself.",
  context: "This chat has filled the model’s context. Start a new chat to go on.",
};

const runningRequest = (turn) => server.status?.running.find(({ id }) => id === turn.attempts.at(-1));

export function isContextFull(turn) {
  return turn.state === "failed" ? turn.error.code === "context_length_exceeded" : turn.finish === "context";
}

// Whether the server is writing what the page already has, as after `kill -9`.
export function isRewriting(turn) {
  const reply = replyTo(turn);
  // What the server remembers, it gives before the request counts as running.
  return Boolean(reply?.isConnected && reply.caughtUp < 1 && runningRequest(turn));
}

function progress(turn) {
  if (server.isLocked) return "Waiting for the key.";
  if (!server.status) return "Waiting for the server. The reply goes on when it is back.";
  const reply = replyTo(turn);
  if (reply && !reply.isConnected) return turn.attempts.length > 0 ? "Rejoining…" : "Sending…";
  const { running, queue } = server.status;
  // A prompt of several passes is read on by an earlier attempt, which the newest waits for.
  const reading = running.find(({ id, prompt }) => prompt && turn.attempts.includes(id));
  const own = runningRequest(turn) ?? reading;
  if (!own && queue.waiting === 0) return "Starting…";
  if (!own) return `In the queue, with ${queue.waiting} waiting in all and ${queue.running_requests} running.`;
  const sentences = [activity({ ...own, client_left: false })];
  if (isRewriting(turn)) sentences.push(`The server lost this reply, and has written ${percent(reply.caughtUp, 1)} of it again.`);
  const limit = turn.options.max_tokens;
  if (!own.prompt && limit && own.tokens_per_second) {
    sentences.push(`At most ${duration((limit - own.completion_tokens) / own.tokens_per_second)} left.`);
  }
  const others = running.filter(({ id }) => !turn.attempts.includes(id)).length;
  if (others > 0) sentences.push(`It shares the model with ${others} more.`);
  return sentences.join(" ");
}

function failure(turn) {
  if (!isContextFull(turn)) return `Failed: ${turn.error.message.replace(/\.?$/, ".")}`;
  const advice = turn.parent === "root" ? "Shorten the message." : "Start a new chat, or shorten the message.";
  return `This does not fit the model’s context. ${advice}`;
}

function remark(turn) {
  if (!hasReply(turn)) return "The reply was empty.";
  const isSame = (other) => other.reasoning.text === turn.reasoning.text && other.answer.text === turn.answer.text;
  const isRepeat = versionsOf(turn).some((other) => other.created < turn.created && other.text === turn.text && isSame(other));
  return isRepeat && turn.options.seed === undefined ? "The same reply as before: the server was started without --sampling." : "";
}

export function standing(turn) {
  if (turn.state === "running") return progress(turn);
  if (turn.state === "stopping") return server.status ? "Stopping…" : "Stopping, once the server answers…";
  if (turn.state === "done") return ENDINGS[turn.finish] ?? remark(turn);
  const ending = turn.state === "failed" ? failure(turn) : "Stopped.";
  if (hasReply(turn)) return ending;
  return `${ending} Not answered, so later turns ${isLeaf(turn) ? "will leave" : "leave"} this message out.`;
}

export function figures({ figures: { prompt, reused, tokens, replayed, speed }, options }) {
  const parts = [];
  if (prompt) parts.push(`${count(reused ?? 0)} of ${count(prompt)} prompt tokens reused`);
  if (tokens) parts.push(`${count(tokens)} tokens` + (replayed ? `, ${count(replayed)} of them replayed` : ""));
  if (speed) parts.push(`${number(speed)} tokens/s`);
  if (tokens && options.seed !== undefined) parts.push(`seed ${options.seed}`);
  return parts.join(" · ");
}
