// The conversations, kept in the database and in step with the page's other tabs.
//
// A turn is a message and its reply. A chat's turns form a tree: an edit or a retry adds a sibling, and so loses nothing.
import { getAll, newId, put, remove } from "./store.js";

const ROOT = "root";
const TITLE_LENGTH = 60;
const NO_SETTINGS = { system: "", effort: "", max_tokens: "", temperature: "", top_p: "", seed: "" };

export const chats = new Map();
export const turns = new Map();
// What has been typed and attached but not sent, by its chat's id.
const drafts = new Map();
const records = { chats, turns, drafts };
const listeners = [];
const otherTabs = new BroadcastChannel("deltafin-records");

export const onChange = (listener) => listeners.push(listener);
export const changed = () => listeners.forEach((listener) => listener());

for (const [name, kept] of Object.entries(records)) {
  for (const record of await getAll(name)) kept.set(record.id, record);
}

otherTabs.onmessage = ({ data: { name, id, record } }) => {
  const kept = records[name];
  if (record) kept.set(id, Object.assign(kept.get(id) ?? {}, record));
  else kept.delete(id);
  changed();
};

function save(name, record) {
  records[name].set(record.id, record);
  put(name, record);
  otherTabs.postMessage({ name, id: record.id, record });
  changed();
}

function forget(name, id) {
  records[name].delete(id);
  remove(name, id);
  otherTabs.postMessage({ name, id });
  changed();
}

export const saveChat = (chat) => save("chats", chat);
export const saveDraft = (chat, change) => save("drafts", { ...draftOf(chat), ...change });
// A reply may end after its chat was deleted.
export const saveTurn = (turn) => chats.has(turn.chat) && save("turns", turn);

export const draftOf = (chat) => drafts.get(chat.id) ?? { id: chat.id, text: "", images: [] };
export const turnsOf = (chat) => [...turns.values()].filter((turn) => turn.chat === chat.id);
export const newestFirst = () => [...chats.values()].sort((one, other) => other.updated - one.updated);
export const hasReply = (turn) => turn.reasoning.text !== "" || turn.answer.text !== "";
export const isLeaf = (turn) => ![...turns.values()].some((other) => other.parent === turn.id);
export const titleOf = (chat) => chat.title || draftOf(chat).text.trim().slice(0, TITLE_LENGTH) || "New chat";

export function versionsOf(turn) {
  const siblings = [...turns.values()].filter((other) => other.chat === turn.chat && other.parent === turn.parent);
  return siblings.sort((one, other) => one.created - other.created);
}

// The turns that are shown, the first first.
export function pathOf(chat) {
  const path = [];
  for (let turn = turns.get(chat.chosen[ROOT]); turn; turn = turns.get(chat.chosen[turn.id])) path.push(turn);
  return path;
}

export function ancestorsOf(turn) {
  const path = [];
  for (let parent = turns.get(turn.parent); parent; parent = turns.get(parent.parent)) path.unshift(parent);
  return path;
}

export function choose(turn) {
  const chat = chats.get(turn.chat);
  chat.chosen[turn.parent] = turn.id;
  saveChat(chat);
}

// A chat that holds nothing yet serves again, so that blank ones don't pile up.
export function newChat(settings = NO_SETTINGS) {
  const isBlank = (chat) => !chat.title && !draftOf(chat).text && draftOf(chat).images.length === 0;
  const blank = newestFirst().find((chat) => isBlank(chat) && turnsOf(chat).length === 0);
  const chat = blank ?? { id: newId(), title: "", settings: { ...settings }, chosen: {} };
  chat.updated = Date.now();
  saveChat(chat);
  return chat;
}

// `options` are the request's fields as they were when it was sent, since only the same request can be rejoined.
export function addTurn(chat, parent, { text, images }, options) {
  const turn = {
    id: newId(),
    chat: chat.id,
    parent: parent ?? ROOT,
    created: Date.now(),
    text,
    images,
    options,
    // "running", "stopping", "stopped", "failed" or "done".
    state: "stopped",
    // `drafted` holds the ranges of the text that a drafter had guessed.
    reasoning: { text: "", drafted: [] },
    answer: { text: "", drafted: [] },
    // The server's ids for its last attempts, the newest last.
    attempts: [],
    figures: {},
  };
  saveTurn(turn);
  chat.title ||= text.trim().replace(/\s+/g, " ").slice(0, TITLE_LENGTH) || "Image";
  chat.updated = turn.created;
  choose(turn);
  return turn;
}

// From now on, the turn's request holds the text so far as a message to continue. The figures are then that request's.
export function continueFromText(turn) {
  turn.start = { reasoning: turn.reasoning.text.length, answer: turn.answer.text.length };
  turn.figures = {};
}

export function deleteChat(chat) {
  for (const holder of [draftOf(chat), ...turnsOf(chat)]) holder.images.forEach(({ id }) => remove("images", id));
  for (const turn of turnsOf(chat)) forget("turns", turn.id);
  forget("drafts", chat.id);
  forget("chats", chat.id);
}
