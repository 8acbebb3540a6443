// How a reply is shown.
import assert from "node:assert/strict";
import { test } from "node:test";

import { DESKTOP, converse, open, picture, press, reaches, say, shows, textOf } from "./support/browser.js";
import { scriptReplies } from "./support/replies.js";

const CODE = `def wide(a, b):\n    return a < b and "${"x".repeat(300)}"`;
const DOCUMENT = `# Title

Some **bold**, *slanted* and \`a < b\` text, with [a link](https://example.com/a?b=1&c=2).

3. third
4. fourth
   - [x] done

| Left | Right |
|---|--:|
| 1 | 2 |

> Quoted.

\`\`\`python
${CODE}
\`\`\`
`;

async function scripted(test, flags = []) {
  const { page } = await open(test, flags, { ...DESKTOP, permissions: ["clipboard-read", "clipboard-write"] });
  const nextReply = await scriptReplies(test, page);
  return { page, nextReply };
}

const clipboard = (page) => page.evaluate(() => (window.realClipboard ?? navigator.clipboard).readText());

test("the model's code is highlighted, and its drafted tokens can be shown", async (test) => {
  const { page } = await open(test, ["--drafter=dspark", "--draft-width=5"]);
  await converse(page, "Write a Python function to reverse a string.");
  await shows(page, "pre .hljs-keyword", "return");
  assert.doesNotMatch(await textOf(page, ".answer"), /```/);
  await press(page, "Settings");
  await page.getByLabel("Show drafted tokens").check();
  await page.locator(".answer .drafted").first().waitFor();
  assert.match(await textOf(page, ".answer"), /^```python\ndef reverse/);
});

test("Markdown is rendered, and code scrolls and can be copied", async (test) => {
  const { page, nextReply } = await scripted(test);
  await say(page, "Show me.");
  const reply = await nextReply();
  for (const character of DOCUMENT) reply.write(character);
  reply.end();
  await reaches(page, "done");
  await picture(page, "markdown");
  const parts = { h1: "Title", strong: "bold", em: "slanted", "p code": "a < b", "ol[start='3'] ul": "☑ done", "td[align=right]": "2", blockquote: "Quoted." };
  for (const [selector, text] of Object.entries(parts)) assert.equal((await textOf(page, `.answer ${selector}`)).trim(), text);
  const link = await page.locator(".answer a").evaluate(({ href, target, rel }) => [href, target, rel]);
  assert.deepEqual(link, ["https://example.com/a?b=1&c=2", "_blank", "noopener noreferrer"]);

  const overflows = (selector) => page.locator(selector).evaluate((node) => node.scrollWidth > node.clientWidth);
  assert.deepEqual([await overflows("pre"), await overflows("#pane")], [true, false]);
  await page.locator(".code button").click();
  await shows(page, ".code button", "Copied");
  assert.equal(await clipboard(page), CODE);

  // As over plain HTTP.
  await page.evaluate(() => {
    window.realClipboard = navigator.clipboard;
    delete Navigator.prototype.clipboard;
  });
  await page.locator(".turn > .controls").getByText("Copy").click();
  await shows(page, ".turn > .controls", "Copied");
  assert.equal(await clipboard(page), DOCUMENT);
});

test("the next token leaves a selection and the code's scrolling alone", async (test) => {
  const { page, nextReply } = await scripted(test);
  await say(page, "Show me.");
  const reply = await nextReply();
  reply.write(`Select me.\n\n\`\`\`python\n${CODE}`);
  await shows(page, "pre", "xxx");
  await page.getByText("Select me.").selectText();
  await page.locator("pre").evaluate((code) => (code.scrollLeft = 200));
  reply.write("\nprint(wide)");
  await shows(page, "pre", "print(wide)");
  assert.equal((await page.evaluate(() => getSelection().toString())).trim(), "Select me.");
  assert.equal(await page.locator("pre").evaluate((code) => code.scrollLeft), 200);
});

test("HTML from the model, the user or the server stays text", async (test) => {
  const markup = '<img src="x" onerror="throw 1"><b>bold</b><script>throw 2</script>';
  const { page, nextReply } = await scripted(test, [`--served-model-name=${markup}`]);
  await say(page, markup);
  const reply = await nextReply();
  reply.think(markup);
  reply.write([markup, `Inline ${markup}`, `<div>\n${markup}\n</div>`, `\`\`\`html\n${markup}\n\`\`\``, `\`\`\`"><b>\n${markup}\n\`\`\``].join("\n\n"));
  reply.fail(markup);
  for (const selector of [".failure", "#model", ".said", ".thoughts"]) await shows(page, selector, markup);
  for (const selector of ["#chat-title", "#chat-list"]) await shows(page, selector, markup.slice(0, 50));
  assert.equal((await textOf(page, ".answer")).split(markup).length - 1, 5);
  assert.equal(await page.locator("b, img[src=x], body script").count(), 0);
});

test("a reply loads nothing, and links only to the web", async (test) => {
  const { page, nextReply } = await scripted(test);
  await say(page, "Show me.");
  const reply = await nextReply();
  reply.end("![a chart](https://example.com/chart.png) [script](javascript:throw(1)) [data](data:text/html,x) [ours](/metrics)");
  await shows(page, ".answer", "a chart script data ours");
  const links = await page.locator(".answer [href]").evaluateAll((all) => all.map(({ href }) => href));
  assert.deepEqual(links, ["https://example.com/chart.png"]);
  assert.equal(await page.locator(".answer img").count(), 0);
});

test("the libraries' licences are served", async (test) => {
  const { page } = await open(test);
  const response = await fetch(await page.getByRole("link", { name: "Licences" }).evaluate(({ href }) => href));
  const licences = await response.text();
  for (const name of ["marked.js", "purify.js", "highlight.js"]) {
    const [, version] = licences.match(new RegExp(`== ${name} is .* ([\\d.]+) ==`));
    const library = await fetch(new URL(name, response.url));
    assert.ok((await library.text()).slice(0, 100).includes(version), name);
  }
});
