// The replies under way, and which tab follows each. Web Locks are missing over plain HTTP, so the tabs agree by messages.
import { changed, saveTurn, turns } from "./chats.js";
import { Reply, cancelLeftovers, measure } from "./reply.js";
import { onStatus, sleep } from "./status.js";

// A browser opens six connections to a host, and /status and Stop need theirs.
export const MOST_REPLIES = 4;
const ROLL_CALL_MS = 2000;
const ANSWER_MS = 400;

// This tab's, by their turns' ids.
const replies = new Map();
const claimedAt = new Map();
// Turns for which no tab has answered yet.
const orphans = new Set();
const otherTabs = new BroadcastChannel("deltafin-replies");

export const replyTo = (turn) => replies.get(turn.id);
export const hasReplies = () => replies.size > 0;
export const isUnderWay = (turn) => turn.state === "running" || turn.state === "stopping";
export const runningTurns = () => [...turns.values()].filter((turn) => turn.state === "running");

async function follow(turn) {
  const reply = new Reply(turn);
  replies.set(turn.id, reply);
  // The fraction parts two tabs that claim it in the same millisecond.
  claimedAt.set(turn.id, Date.now() + Math.random());
  otherTabs.postMessage({ kind: "claim", id: turn.id, at: claimedAt.get(turn.id) });
  await reply.run();
  if (replyTo(turn) === reply) replies.delete(turn.id);
  changed();
}

export function start(turn) {
  turn.state = "running";
  turn.error = null;
  saveTurn(turn);
  follow(turn);
  // Asks the browser not to clear our database when its disk is short.
  navigator.storage?.persist?.();
}

export function stop(turn) {
  if (turn.state !== "running") return;
  if (replyTo(turn)) return replyTo(turn).stop();
  otherTabs.postMessage({ kind: "stop", id: turn.id });
  // In case no tab follows it just now.
  turn.state = "stopping";
  saveTurn(turn);
}

otherTabs.onmessage = ({ data: { kind, id, at } }) => {
  const reply = replies.get(id);
  if (kind === "claim") orphans.delete(id);
  if (!reply) return;
  if (kind === "ask") otherTabs.postMessage({ kind: "claim", id, at: claimedAt.get(id) });
  if (kind === "stop") stop(reply.turn);
  if (kind === "claim" && at > claimedAt.get(id)) {
    reply.release();
    replies.delete(id);
  }
};

// Runs for as long as the page, and takes up the replies whose tab was reloaded or closed.
export async function adoptOrphans() {
  for (;;) {
    const others = [...turns.values()].filter((turn) => isUnderWay(turn) && !replyTo(turn));
    for (const { id } of others) {
      orphans.add(id);
      otherTabs.postMessage({ kind: "ask", id });
    }
    await sleep(ANSWER_MS);
    for (const turn of others) if (orphans.delete(turn.id) && isUnderWay(turn) && !replyTo(turn)) follow(turn);
    await sleep(ROLL_CALL_MS);
  }
}

onStatus((status) => {
  if (!status) return;
  for (const turn of turns.values()) {
    const reply = replyTo(turn);
    const isOurs = reply ? reply.isConnected : claimedAt.has(turn.id) && !isUnderWay(turn);
    if (isOurs && measure(turn, status)) saveTurn(turn);
    if (reply?.isConnected) cancelLeftovers(turn, status);
  }
});

addEventListener("pagehide", () => replies.forEach((reply) => reply.save()));
