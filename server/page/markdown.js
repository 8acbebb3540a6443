// Markdown as elements. HTML in it stays text, an image is only a link, and all markup passes the sanitiser.
import { copyButton } from "./clipboard.js";
import { element } from "./show.js";
import highlighter from "./vendor/highlight.js";
import { Marked } from "./vendor/marked.js";
import purifier from "./vendor/purify.js";

// A growing block is highlighted anew for each token, so a longer one stays plain.
const MOST_HIGHLIGHTED = 50_000;
const ALLOWED = {
  ALLOWED_TAGS: "a blockquote br code del em h1 h2 h3 h4 h5 h6 hr li ol p pre span strong table tbody td th thead tr ul".split(" "),
  ALLOWED_ATTR: ["align", "class", "href", "start", "title"],
  ADD_URI_SAFE_ATTR: ["align", "start"],
  ALLOWED_URI_REGEXP: /^(https?|mailto):/i,
  RETURN_DOM_FRAGMENT: true,
};

const marked = new Marked({
  breaks: true,
  tokenizer: { html: () => undefined, tag: () => undefined },
  renderer: {
    checkbox: ({ checked }) => (checked ? "☑ " : "☐ "),
    image(token) {
      return this.link({ ...token, tokens: [{ type: "text", text: token.text || token.href }] });
    },
  },
});

function frameCode(code) {
  const text = code.textContent.replace(/\n$/, "");
  const language = code.className.replace("language-", "");
  if (highlighter.getLanguage(language) && text.length <= MOST_HIGHLIGHTED) {
    code.replaceChildren(purifier.sanitize(`<code>${highlighter.highlight(text, { language }).value}</code>`, ALLOWED));
    code.replaceChildren(...code.firstChild.childNodes);
  }
  const block = code.parentElement;
  const frame = element("div", "code", element("div", "heading", element("span", "quiet", language), copyButton(() => text)));
  block.tabIndex = 0;
  block.replaceWith(frame);
  frame.append(block);
}

function build(token) {
  const block = element("div", "block", purifier.sanitize(marked.parser([token]), ALLOWED));
  block.querySelectorAll("pre > code").forEach(frameCode);
  for (const link of block.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noopener noreferrer" });
  return block;
}

const sources = new WeakMap();

// Only the blocks that have changed are built again, so a reader's selection and scrolling outlive the next token.
export function showMarkdown(parent, text) {
  const all = marked.lexer(text);
  const tokens = all.filter(({ type }) => type !== "space" && type !== "def");
  // A link may be defined after its use.
  const links = JSON.stringify(all.links);
  tokens.forEach((token, index) => {
    const old = parent.children[index];
    const source = token.raw.trimEnd() + links;
    if (old && sources.get(old) === source) return;
    const block = build(token);
    sources.set(block, source);
    if (!old) return parent.append(block);
    const offsets = Array.from(old.querySelectorAll("pre, table"), (wide) => wide.scrollLeft);
    old.replaceWith(block);
    block.querySelectorAll("pre, table").forEach((wide, at) => offsets[at] && (wide.scrollLeft = offsets[at]));
  });
  while (parent.children.length > tokens.length) parent.lastElementChild.remove();
}
