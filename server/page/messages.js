// Turns as the API's messages.
import { hasReply } from "./chats.js";
import { urlOf } from "./images.js";

async function userMessage({ text, images }) {
  if (images.length === 0) return { role: "user", content: text };
  const urls = await Promise.all(images.map(urlOf));
  const content = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  if (text) content.push({ type: "text", text });
  return { role: "user", content };
}

// A turn that the model never answered is left out, unless it is the one `asking`.
export async function messagesOf(system, earlier, asking) {
  const messages = system ? [{ role: "system", content: system }] : [];
  for (const turn of earlier.filter(hasReply)) {
    messages.push(await userMessage(turn));
    messages.push({ role: "assistant", content: turn.answer.text, reasoning_content: turn.reasoning.text || undefined });
  }
  if (asking) messages.push(await userMessage(asking));
  return messages;
}
