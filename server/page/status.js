// Polling /status, and telling the rest of the page.
import { call } from "./api.js";

const POLL_MS = 500;
// Each refused poll is a line in the server's log.
const LOCKED_POLL_MS = 4000;
const PATIENCE_MS = 5000;

// `status` is null while the server gives none. `last` is the last that it gave.
export const server = { status: null, last: null, isLocked: false, problem: "" };

const listeners = [];
let asked = 0;
let answered = 0;

export const onStatus = (listener) => listeners.push(listener);
export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

async function explain(error) {
  if (error.status === 401) return "";
  if (error.status < 500) return `The server refuses this page: ${error.message}`;
  // A server that is loading holds back all answers but this one.
  const isHeld = error.name === "TimeoutError";
  const health = isHeld && (await call("health", { signal: AbortSignal.timeout(1000) }).catch((refusal) => refusal));
  return health.code === "loading" ? "The server is loading its model…" : "The server is not answering. Trying again…";
}

// Gives a fresh status, or null.
export async function refresh() {
  const turn = ++asked;
  let news;
  try {
    const response = await call("status", { signal: AbortSignal.timeout(PATIENCE_MS), cache: "no-store" });
    const status = await response.json();
    news = { status, last: status, isLocked: false, problem: "" };
  } catch (error) {
    news = { status: null, isLocked: error.status === 401, problem: await explain(error) };
  }
  if (turn > answered) {
    answered = turn;
    Object.assign(server, news);
    for (const listener of listeners) listener(server.status);
  }
  return news.status;
}

export const pause = () => sleep(server.isLocked ? LOCKED_POLL_MS : POLL_MS);

// Runs for as long as the page. A hidden tab polls only while `isNeeded`.
export async function poll(isNeeded) {
  for (;;) {
    if (!document.hidden || isNeeded()) await refresh();
    await pause();
  }
}
