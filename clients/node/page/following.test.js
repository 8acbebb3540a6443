// The pane follows a reply, unless its reader has scrolled up.
import assert from "node:assert/strict";
import { test } from "node:test";

import { GREETING, button, open, press, reaches, say, shows, until } from "./support/browser.js";
import { scriptReplies } from "./support/replies.js";
import { SLOW } from "./support/server.js";

const paragraphs = (name) => Array.from({ length: 40 }, (_, index) => `${name} ${index}\n\n`).join("");
const hiddenBelow = (page) => page.locator("#pane").evaluate((pane) => pane.scrollHeight - pane.scrollTop - pane.clientHeight);
const isAtEnd = (page) => until("the end is in view", async () => (await hiddenBelow(page)) < 2);

test("a reply that waited in the queue arrives in view", async (test) => {
  const { page, server } = await open(test, [...SLOW, "--parallel=1"], { viewport: { width: 1100, height: 420 } });
  await say(page, "Hello!");
  await shows(page, ".turn[data-state=done]", GREETING);
  const release = await server.occupy();
  await say(page, "Write a Python function to reverse a string.");
  await shows(page, ".standing", "In the queue");
  await release();
  await reaches(page, "done");
  await isAtEnd(page);
  assert.ok((await page.locator("#pane").evaluate((pane) => pane.scrollTop)) > 100);
});

test("a reader who scrolls up is left there, until they go to the end", async (test) => {
  const { page } = await open(test);
  const nextReply = await scriptReplies(test, page);
  await say(page, "Go on.");
  const reply = await nextReply();
  reply.write(paragraphs("first"));
  await shows(page, ".answer", "first 39");
  await isAtEnd(page);

  await page.locator("#pane").hover();
  await page.mouse.wheel(0, -300);
  await button(page, "Go to the end").waitFor();
  reply.write(paragraphs("second"));
  await shows(page, ".answer", "second 39");
  assert.ok((await hiddenBelow(page)) > 1000);

  await press(page, "Go to the end");
  reply.write(paragraphs("third"));
  await shows(page, ".answer", "third 39");
  await isAtEnd(page);
});
