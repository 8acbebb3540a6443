// Which chat this tab shows. It is in the address, so that a reload, a bookmark and Back all find it.
import { changed, chats, newChat, newestFirst } from "./chats.js";

export function currentChat() {
  const named = chats.get(location.hash.slice(1));
  if (named) return named;
  const chat = newestFirst()[0] ?? newChat();
  history.replaceState(null, "", `#${chat.id}`);
  return chat;
}

export function openChat(chat) {
  if (chat !== currentChat()) history.pushState(null, "", `#${chat.id}`);
  changed();
}

addEventListener("popstate", changed);
