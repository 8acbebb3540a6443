// Keeping chats, and what can be done with one.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";

import { GREETING, box, converse, hides, open, press, reaches, sentBy, set, setting, shows, textOf } from "./support/browser.js";

const said = (page) => page.locator(".said").allTextContents();
const roles = ({ messages }) => messages.map(({ role }) => role);

async function exported(page, name) {
  const [download] = await Promise.all([page.waitForEvent("download"), press(page, name)]);
  return [download.suggestedFilename(), readFileSync(await download.path(), "utf8")];
}

test("a reload keeps the conversation, the unsent text and the settings", async (test) => {
  const { page } = await open(test);
  await converse(page, "Hello!");
  await set(page, "System prompt", "Be brief.");
  await page.getByLabel("Thinking").selectOption("low");
  await page.getByLabel("Show drafted tokens").check();
  await box(page).fill("Half a\nthought");
  await page.reload();

  await shows(page, ".answer", GREETING);
  await shows(page, ".numbers", /of 86 prompt tokens reused/);
  assert.equal(await box(page).inputValue(), "Half a\nthought");
  assert.equal(await (await setting(page, "System prompt")).inputValue(), "Be brief.");
  assert.equal(await page.getByLabel("Thinking").inputValue(), "low");
  assert.ok(await page.getByLabel("Show drafted tokens").isChecked());
});

test("New chat destroys nothing, and Delete asks first", async (test) => {
  const { page } = await open(test);
  await converse(page, "Hello!");
  await box(page).fill("Unsent");
  await press(page, "New chat");
  await hides(page, ".turn");
  assert.equal(await box(page).inputValue(), "");
  assert.deepEqual(roles(await converse(page, "Who are you?")), ["user"]);
  await set(page, "Name", "Introductions");
  await page.reload();

  await press(page, "Hello!");
  await shows(page, ".answer", GREETING);
  assert.equal(await box(page).inputValue(), "Unsent");
  await page.goBack();
  await shows(page, ".said", "Who are you?");

  await press(page, "Settings");
  page.once("dialog", (dialog) => dialog.dismiss());
  await press(page, "Delete chat");
  assert.deepEqual(await page.locator("#chat-list li").allTextContents(), ["Introductions", "Hello!"]);
  page.once("dialog", (dialog) => dialog.accept());
  await press(page, "Delete chat");
  await page.reload();
  await shows(page, ".answer", GREETING);
  assert.deepEqual(await page.locator("#chat-list li").allTextContents(), ["Hello!"]);
});

test("Edit and Retry add versions, and the earlier ones stay", async (test) => {
  const { page } = await open(test);
  await converse(page, "Hello!");
  await converse(page, "Who are you?");
  await page.getByRole("button", { name: "Edit" }).first().click();
  await page.getByLabel("Edited text").fill("Hi!");
  assert.deepEqual((await sentBy(page, "Send edit")).messages, [{ role: "user", content: "Hi!" }]);
  await shows(page, ".version", "2 of 2");
  await reaches(page, "done");
  assert.deepEqual(await said(page), ["Hi!"]);

  await press(page, "Earlier version");
  await shows(page, ".version", "1 of 2");
  assert.deepEqual(await said(page), ["Hello!", "Who are you?"]);
  const answer = await textOf(page, ".answer");
  assert.deepEqual(roles(await sentBy(page, "Retry")), ["user", "assistant", "user"]);
  await shows(page, ".turn:last-child .version", "2 of 2");
  await shows(page, ".standing", "The same reply as before");
  assert.equal(await textOf(page, ".answer"), answer);
});

test("a chat exports as Markdown, and as JSON that the API takes", async (test) => {
  const { page, server } = await open(test);
  await set(page, "System prompt", "You are a helpful assistant.");
  await converse(page, "Hello!");
  const [markdownName, markdown] = await exported(page, "Export Markdown");
  const [jsonName, json] = await exported(page, "Export JSON");
  const thoughts = await textOf(page, ".thoughts");

  assert.deepEqual([markdownName, jsonName], ["Hello.md", "Hello.json"]);
  const blocks = ["# Hello!", "## System", "You are a helpful assistant.", "## User", "Hello!", "## Assistant", `> ${thoughts}`, GREETING];
  assert.equal(markdown, `${blocks.join("\n\n")}\n`);
  assert.deepEqual(JSON.parse(json).messages.at(-1), { role: "assistant", content: GREETING, reasoning_content: thoughts });
  assert.equal((await server.post("/tokenize", JSON.parse(json))).status, 200);
});

test("a browser that can't save says so, and still chats", async (test) => {
  const { page } = await open(test);
  await page.evaluate(() => {
    IDBObjectStore.prototype.put = () => {
      throw new DOMException("full", "QuotaExceededError");
    };
  });
  await converse(page, "Hello!");
  await shows(page, "#unsaved", "could not save the chats (QuotaExceededError)");
  await shows(page, ".answer", GREETING);
});
