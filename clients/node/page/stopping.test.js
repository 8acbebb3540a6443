// Stop, and going on afterwards.
import assert from "node:assert/strict";
import { test } from "node:test";

import { GREETING, box, converse, open, picture, press, reaches, say, sentBy, set, shows, textOf, until } from "./support/browser.js";
import { assertUnbroken, grows, makeEndless, scriptReplies, stop } from "./support/replies.js";
import { LONG_PROMPT, SLOW } from "./support/server.js";

test("Stop stops the reading of a prompt, and leaves the box alone", async (test) => {
  const { page, server } = await open(test, SLOW);
  await say(page, LONG_PROMPT);
  await shows(page, ".standing", /^Reading a prompt of [\d,]+ tokens: \d+%, layer \d of 8, about .+ left/);
  await picture(page, "reading");
  await stop(page);
  assert.deepEqual((await server.status()).running, []);
  await shows(page, ".unanswered .standing", /^Stopped\. Not answered/);
  assert.equal(await box(page).inputValue(), "");
  assert.deepEqual((await converse(page, "Hello!")).messages, [{ role: "user", content: "Hello!" }]);
});

test("it says Stopped only once the server has", async (test) => {
  const { page, server } = await open(test, SLOW);
  await say(page, LONG_PROMPT);
  await shows(page, ".standing", "Reading a prompt");
  server.signal("SIGSTOP");
  await press(page, "Stop");
  await shows(page, ".standing", "Stopping, once the server answers");
  server.signal("SIGCONT");
  await reaches(page, "stopped");
  await until("the model is idle", async () => (await server.status()).running.length === 0);
});

test("Stop gives up a place in the queue", async (test) => {
  const { page, server } = await open(test, [...SLOW, "--parallel=1"]);
  await server.occupy();
  await say(page, "Hello!");
  await shows(page, ".standing", "In the queue, with 1 waiting in all and 1 running");
  await stop(page);
  const { queue } = await server.status();
  assert.deepEqual([queue.running_requests, queue.waiting], [1, 0]);
});

test("Stop stops only its own request", async (test) => {
  const { page, server } = await open(test, SLOW);
  await server.occupy();
  await say(page, `# Mine\n${LONG_PROMPT}`);
  await shows(page, ".standing", /^Reading a prompt.*shares the model with 1 more/);
  assert.equal(await page.locator("#activity li").count(), 2);
  await stop(page);
  await shows(page, "#requests tr", "cancelled");
  await shows(page, "#running", /^1 of \d+/);
});

test("Continue goes on from a stopped reply", async (test) => {
  const { page, server } = await open(test, SLOW);
  await makeEndless(page);
  const body = await say(page, "Hello!");
  await grows(page);
  await stop(page);
  // The browser reports a request either as the page sent it or as `makeEndless` changed it.
  assert.deepEqual((await sentBy(page, "Continue")).messages, body.messages);
  await grows(page);
  await stop(page);
  await assertUnbroken(page, server, body);
});

test("Continue goes on from a limit, in the reasoning and in the answer", async (test) => {
  const { page } = await open(test);
  await set(page, "Most tokens", "5");
  await converse(page, "Hello!");
  await shows(page, ".standing", "reached the limit");
  await set(page, "Most tokens", "18");
  await sentBy(page, "Continue");
  await shows(page, ".turn[data-state=done] .answer", "Hello");
  assert.notEqual((await textOf(page, ".answer")).trim(), GREETING);
  await set(page, "Most tokens", "");
  await sentBy(page, "Continue");
  await shows(page, ".turn[data-state=done] .answer", GREETING);
  assert.equal(await textOf(page, ".thoughts"), "The user greets me. I'll answer briefly.");
});

test("Escape stops a reply, but Escape and Enter belong to an IME while it composes", async (test) => {
  const { page } = await open(test);
  const nextReply = await scriptReplies(test, page);
  await say(page, "Hello!");
  const reply = await nextReply();
  await box(page).focus();
  const devtools = await page.context().newCDPSession(page);
  for (const key of ["Escape", "Enter"]) {
    await devtools.send("Input.imeSetComposition", { text: "にほん", selectionStart: 3, selectionEnd: 3 });
    await devtools.send("Input.dispatchKeyEvent", { type: "rawKeyDown", key });
  }
  await devtools.send("Input.insertText", { text: "日本" });
  reply.write("Still here.");
  await shows(page, ".turn[data-state=running] .answer", "Still here.");
  assert.ok(await page.locator("#refusal").isHidden());

  await page.keyboard.press("Escape");
  await reaches(page, "stopped");
  assert.equal(await box(page).inputValue(), "日本");
});
