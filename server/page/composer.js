// The box for the next message, and its images. Both are saved as they change.
import { draftOf, saveDraft } from "./chats.js";
import { currentChat } from "./current.js";
import { IMAGE_TYPES, MOST_IMAGES, forgetImage, keepImage, thumbnail } from "./images.js";
import { isSendKey, isTouch } from "./keyboard.js";
import { byId, rebuild, setNotice } from "./show.js";
import { server } from "./status.js";

const message = byId("message");
const takesImages = () => server.last?.model.images === true;
let shownChat = null;

export const refuse = (why) => setNotice(byId("refusal"), why);

async function attach(files) {
  if (!takesImages()) return refuse(server.last ? "This server’s model takes no images." : "Images must wait for the server.");
  const chat = currentChat();
  const problems = new Set();
  for (const file of files) {
    try {
      if (draftOf(chat).images.length >= MOST_IMAGES) throw new Error(`A message holds at most ${MOST_IMAGES} images.`);
      const image = await keepImage(file);
      saveDraft(chat, { images: [...draftOf(chat).images, image] });
    } catch (error) {
      problems.add(error.message);
    }
  }
  refuse([...problems].join(" "));
}

function detach(chat, image) {
  saveDraft(chat, { images: draftOf(chat).images.filter(({ id }) => id !== image.id) });
  forgetImage(image);
}

function fitText() {
  message.style.height = "auto";
  if (message.value) message.style.height = `${message.scrollHeight + 2}px`;
}

export function showComposer(chat, isBusy) {
  const { text, images } = draftOf(chat);
  if (chat !== shownChat) refuse("");
  shownChat = chat;
  if (message.value !== text) {
    message.value = text;
    fitText();
  }
  rebuild(byId("attached"), images, () => images.map((image) => thumbnail(image, () => detach(chat, image))));
  if (document.activeElement === byId(isBusy ? "send" : "stop") && !isTouch()) message.focus();
  byId("attach").hidden = !takesImages();
  byId("send").hidden = isBusy;
  byId("stop").hidden = !isBusy;
}

// `send` gives whether it has taken the message.
export function onSend(send) {
  byId("ask").addEventListener("submit", (event) => {
    event.preventDefault();
    const chat = currentChat();
    const draft = draftOf(chat);
    if (!draft.text.trim() && draft.images.length === 0) return;
    if (!send(draft)) return;
    saveDraft(chat, { text: "", images: [] });
    message.value = "";
    fitText();
  });
}

message.placeholder = isTouch() ? "Message" : "Enter sends, Shift+Enter starts a line";
message.addEventListener("input", () => {
  saveDraft(currentChat(), { text: message.value });
  fitText();
});
message.addEventListener("keydown", (event) => {
  if (!isSendKey(event)) return;
  event.preventDefault();
  byId("ask").requestSubmit();
});
message.addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // A spreadsheet's cells come both as text and as a picture.
  const isRichText = types.includes("text/plain") && types.includes("text/html");
  if (files.length === 0 || isRichText) return;
  event.preventDefault();
  attach([...files]);
});

byId("files").accept = IMAGE_TYPES.join();
byId("attach").addEventListener("click", () => byId("files").click());
byId("files").addEventListener("change", ({ target }) => {
  attach([...target.files]);
  target.value = "";
});

// Anywhere on the page, or a near miss would have the browser open the file in its place.
document.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
document.addEventListener("drop", (event) => {
  if (event.dataTransfer.files.length === 0) return;
  event.preventDefault();
  attach([...event.dataTransfer.files]);
});
