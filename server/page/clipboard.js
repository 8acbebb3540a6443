// Copy buttons.
import { button, element } from "./show.js";

const CONFIRMATION_MS = 1500;

// `navigator.clipboard` is missing over plain HTTP.
function copyBySelecting(text) {
  const focused = document.activeElement;
  const field = Object.assign(element("textarea", "unseen"), { value: text, readOnly: true });
  document.body.append(field);
  field.select();
  const isCopied = document.execCommand("copy");
  field.remove();
  focused?.focus();
  return isCopied;
}

async function copy(text) {
  if (!navigator.clipboard) return copyBySelecting(text);
  return navigator.clipboard.writeText(text).then(() => true, () => copyBySelecting(text));
}

export function copyButton(getText) {
  return button("Copy", async (pressed) => {
    pressed.textContent = (await copy(getText())) ? "Copied" : "Not copied";
    setTimeout(() => (pressed.textContent = "Copy"), CONFIRMATION_MS);
  });
}
