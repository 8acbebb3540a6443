// Saving a chat as a file: the versions that are shown, with their reasoning and images.
import { pathOf, titleOf } from "./chats.js";
import { urlOf } from "./images.js";
import { messagesOf } from "./messages.js";
import { element } from "./show.js";

const DOWNLOAD_MS = 60_000;

function download(chat, extension, type, text) {
  const name = titleOf(chat).replace(/[^\p{L}\p{N}]+/gu, "-").replace(/^-|-$/g, "") || "chat";
  const href = URL.createObjectURL(new Blob([text], { type }));
  Object.assign(element("a", ""), { href, download: `${name}.${extension}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_MS);
}

// The one that the last reply had, whatever has been typed since.
const systemOf = (chat) => pathOf(chat).at(-1)?.options.system ?? chat.settings.system;

export async function exportMarkdown(chat) {
  const blocks = [`# ${titleOf(chat)}`];
  if (systemOf(chat)) blocks.push("## System", systemOf(chat));
  for (const { text, images, reasoning, answer } of pathOf(chat)) {
    blocks.push("## User");
    for (const image of images) blocks.push(`![image](${await urlOf(image)})`);
    blocks.push(text, "## Assistant", reasoning.text && reasoning.text.replace(/^/gm, "> "), answer.text);
  }
  download(chat, "md", "text/markdown", `${blocks.filter(Boolean).join("\n\n")}\n`);
}

// As the body of a request.
export async function exportJson(chat) {
  const messages = await messagesOf(systemOf(chat), pathOf(chat));
  download(chat, "json", "application/json", `${JSON.stringify({ messages }, null, 2)}\n`);
}
