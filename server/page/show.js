// Building elements and spelling figures. Strings only ever become text nodes.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

export function button(label, onClick) {
  const made = element("button", "small", label);
  made.type = "button";
  made.addEventListener("click", () => onClick(made));
  return made;
}

// Text that stays the same is left alone, so that it can be selected and is not announced again.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function setNotice(node, text) {
  setText(node, text);
  node.hidden = !text;
}

// Moves only what is out of place, as a move drops the focus and the selection.
export function setChildren(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  children.forEach((child, index) => {
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
  });
}

// Rebuilds a parent's children only when the data behind them has changed.
const shown = new WeakMap();
export function rebuild(parent, data, build) {
  const key = JSON.stringify(data);
  if (shown.get(parent) === key) return;
  shown.set(parent, key);
  parent.replaceChildren(...build());
}

export const count = (value) => value.toLocaleString("en");
export const sum = (values) => values.reduce((total, value) => total + value, 0);
export const words = (name) => name.replaceAll("_", " ");
export const number = (value) => (Number.isFinite(value) ? value.toLocaleString("en", { maximumSignificantDigits: 3 }) : "–");
export const percent = (part, whole) => (whole > 0 ? `${Math.round((100 * part) / whole)}%` : "–");

export function size(bytes) {
  const power = Math.min(4, Math.max(1, Math.floor(Math.log2(bytes) / 10)));
  return `${number(bytes / 1024 ** power)} ${" KMGT"[power]}iB`;
}

export function duration(seconds) {
  if (!Number.isFinite(seconds)) return "–";
  if (seconds < 1) return `${Math.round(1000 * seconds)} ms`;
  if (seconds < 120) return `${number(seconds)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${number(seconds / 3600)} h`;
}

// Parts are [name, amount, shade]. Each is given its share of `whole` along one dimension.
export function segments(parts, whole, dimension) {
  return parts.map(([, amount, shade]) => {
    const segment = element("div", `shade-${shade}`);
    segment.style[dimension] = `${whole > 0 ? (100 * amount) / whole : 0}%`;
    return segment;
  });
}

export function bar(label, figure, parts, whole, spell) {
  const key = ([name, amount, shade]) => element("span", "", element("i", `shade-${shade}`), `${name} ${spell(amount)}`);
  return element(
    "div",
    "bar",
    element("div", "labels", element("span", "", label), element("span", "", figure)),
    element("div", "track", ...segments(parts, whole, "width")),
    element("div", "legend", ...(spell ? parts.map(key) : [])),
  );
}
