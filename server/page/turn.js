// One turn on the page: the message, the reply, and what can be done with them.
import { figures, isContextFull, isRewriting, standing } from "./captions.js";
import { choose, hasReply, isLeaf, versionsOf } from "./chats.js";
import { copyButton } from "./clipboard.js";
import { thumbnail } from "./images.js";
import { isComposing, isSendKey } from "./keyboard.js";
import { showMarkdown } from "./markdown.js";
import { isUnderWay, replyTo } from "./replies.js";
import { button, element, rebuild, setNotice, setText } from "./show.js";

function withMarks({ text, drafted }) {
  const pieces = [];
  let shown = 0;
  for (const [start, end] of drafted) {
    pieces.push(text.slice(shown, start), element("span", "drafted", text.slice(start, end)));
    shown = end;
  }
  return [...pieces, text.slice(shown)];
}

// Appending keeps a selection.
function showPlain(parent, text) {
  const node = parent.firstChild;
  if (node && text.startsWith(node.data)) node.appendData(text.slice(node.length));
  else parent.replaceChildren(text);
}

// Gives a function that keeps `parent` showing a part of the reply. Marks need the text as it was written.
function partView(parent, show) {
  let shownText = "";
  let hadMarks = false;
  return (part, hasMarks) => {
    if (part.text === shownText && hasMarks === hadMarks) return;
    if (hasMarks !== hadMarks) parent.replaceChildren();
    parent.classList.toggle("marked", hasMarks);
    if (hasMarks) parent.replaceChildren(...withMarks(part));
    else show(parent, part.text);
    shownText = part.text;
    hadMarks = hasMarks;
  };
}

function editor(turn, onSend, onClose) {
  const field = Object.assign(element("textarea", ""), { value: turn.text, rows: 4, ariaLabel: "Edited text" });
  const pictures = element("div", "images");
  const images = new Set(turn.images);
  for (const image of images) {
    const picture = thumbnail(image, () => images.delete(image) && picture.remove());
    pictures.append(picture);
  }
  const send = () => {
    const isEmpty = !field.value.trim() && images.size === 0;
    if (!isEmpty && onSend({ text: field.value, images: [...images] })) onClose();
  };
  field.addEventListener("keydown", (event) => {
    if (isSendKey(event)) send();
    else if (event.key === "Escape" && !isComposing(event)) onClose();
    else return;
    event.preventDefault();
  });
  return element("div", "editor", pictures, field, element("div", "controls", button("Send edit", send), button("Cancel", onClose)));
}

function versionPicker(versions, index) {
  if (versions.length === 1) return [];
  const step = (label, ariaLabel, other) => Object.assign(button(label, () => choose(other)), { ariaLabel, disabled: !other });
  return [
    step("‹", "Earlier version", versions[index - 1]),
    element("span", "quiet version", `${index + 1} of ${versions.length}`),
    step("›", "Later version", versions[index + 1]),
  ];
}

// `actions` has `resend(turn, message)`, `resume(turn)`, `retry(turn)` and `newChat()`.
export function turnView(turn, actions) {
  const pictures = element("div", "images", ...turn.images.map((image) => thumbnail(image)));
  const message = element("div", "user", pictures, element("div", "said", turn.text));
  const thoughts = element("div", "thoughts");
  const reasoning = element("details", "", element("summary", "", "Reasoning"), thoughts);
  const answer = element("div", "answer");
  const note = element("p", "standing");
  const numbers = element("p", "quiet numbers");
  const buttons = element("div", "controls");
  const root = element("article", "turn", message, reasoning, answer, note, numbers, buttons);
  const showThoughts = partView(thoughts, showPlain);
  const showAnswer = partView(answer, showMarkdown);
  reasoning.open = isUnderWay(turn) || !turn.answer.text;

  function edit() {
    if (!message.isConnected) return;
    const form = editor(turn, (edited) => actions.resend(turn, edited), () => form.replaceWith(message));
    message.replaceWith(form);
    form.querySelector("textarea").focus();
  }

  const makers = {
    copy: () => copyButton(() => turn.answer.text),
    skip: () => button("Continue from here", () => replyTo(turn)?.skipAhead()),
    resume: () => button("Continue", () => actions.resume(turn)),
    retry: () => button("Retry", () => actions.retry(turn)),
    edit: () => button("Edit", edit),
    newChat: () => button("Start a new chat", actions.newChat),
  };

  function showButtons() {
    const isOver = !isUnderWay(turn);
    const isCutShort = turn.state !== "done" || turn.finish === "length";
    const offers = {
      copy: turn.answer.text !== "",
      skip: isRewriting(turn),
      resume: isOver && isCutShort && hasReply(turn) && isLeaf(turn) && !isContextFull(turn),
      retry: isOver,
      edit: isOver,
      newChat: isOver && isContextFull(turn),
    };
    const names = Object.keys(offers).filter((name) => offers[name]);
    const versions = versionsOf(turn);
    const build = () => [...versionPicker(versions, versions.indexOf(turn)), ...names.map((name) => makers[name]())];
    rebuild(buttons, [names, versions.map(({ id }) => id)], build);
  }

  function update(hasMarks) {
    root.dataset.state = turn.state;
    root.classList.toggle("unanswered", !isUnderWay(turn) && !hasReply(turn));
    reasoning.hidden = !turn.reasoning.text;
    showThoughts(turn.reasoning, hasMarks);
    showAnswer(turn.answer, hasMarks);
    note.classList.toggle("failure", turn.state === "failed");
    setNotice(note, standing(turn));
    setText(numbers, figures(turn));
    showButtons();
  }

  return { root, update };
}
