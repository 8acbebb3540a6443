// The list of chats, and on a narrow screen the switch between it, the chat and the dashboard.
import { newChat, newestFirst, titleOf } from "./chats.js";
import { currentChat, openChat } from "./current.js";
import { isTouch } from "./keyboard.js";
import { runningTurns } from "./replies.js";
import { byId, element, setChildren, setText } from "./show.js";

let items = new Map();

function showView(name) {
  document.body.dataset.view = name;
  for (const tab of byId("views").children) tab.ariaCurrent = String(tab.value === name);
}

function enter(chat) {
  openChat(chat);
  showView("chat");
  if (!isTouch()) byId("message").focus();
}

export const startNewChat = () => enter(newChat(currentChat().settings));

function item(chat) {
  const opener = element("button", "");
  opener.addEventListener("click", () => enter(chat));
  return element("li", "", opener);
}

export function showList(current) {
  const busy = new Set(runningTurns().map((turn) => turn.chat));
  items = new Map(newestFirst().map((chat) => [chat, items.get(chat) ?? item(chat)]));
  for (const [chat, { firstChild: opener }] of items) {
    setText(opener, titleOf(chat));
    opener.title = busy.has(chat.id) ? "A reply is under way" : new Date(chat.updated).toLocaleString();
    opener.ariaCurrent = String(chat === current);
    opener.classList.toggle("busy", busy.has(chat.id));
  }
  setChildren(byId("chat-list"), [...items.values()]);
}

byId("new-chat").addEventListener("click", startNewChat);
for (const tab of byId("views").children) tab.addEventListener("click", () => showView(tab.value));
