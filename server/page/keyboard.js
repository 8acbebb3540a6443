// What keys mean in a box for a message.

// Safari ends a composition before the key that ended it arrives, and marks that key with 229.
export const isComposing = (event) => event.isComposing || event.keyCode === 229;

// A keyboard on the screen has no Shift+Enter, so there Enter starts a line.
export const isTouch = () => matchMedia("(pointer: coarse)").matches;

export function isSendKey(event) {
  if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return false;
  return event.ctrlKey || event.metaKey || !isTouch();
}
