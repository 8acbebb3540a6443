// Requests that fail, servers that die, and keys.
import assert from "node:assert/strict";
import { test } from "node:test";

import { GREETING, converse, hides, open, picture, press, reaches, say, sentBy, shows, textOf, visit } from "./support/browser.js";
import { makeEndless, scriptReplies } from "./support/replies.js";
import { LONG_PROMPT, SLOW, TestServer } from "./support/server.js";

test("a prompt that fails before its first token is marked, and Retry sends it", async (test) => {
  const { page, server } = await open(test, [...SLOW, "--parallel=1", "--queue=0"]);
  const release = await server.occupy();
  await say(page, "Hello!");
  await shows(page, ".unanswered .failure", /^Failed: the model is busy.* later turns will leave this message out/);
  await picture(page, "failed");
  await release();
  await shows(page, "#activity", "Idle");
  await sentBy(page, "Retry");
  await reaches(page, "done");
  assert.equal(await page.locator(".unanswered, .version").count(), 0);
  const { messages } = await say(page, "Thanks.");
  assert.deepEqual(messages.map(({ content }) => content), ["Hello!", GREETING, "Thanks."]);
});

test("a reply that fails half way keeps its text, and can be continued", async (test) => {
  const { page } = await open(test);
  const nextReply = await scriptReplies(test, page);
  await say(page, "Count.");
  const first = await nextReply();
  first.write("One, tw");
  first.fail("a drive failed");
  await shows(page, ".failure", "Failed: a drive failed.");
  await shows(page, ".answer", "One, tw");
  assert.deepEqual(await sentBy(page, "Continue"), first.body);
  const second = await nextReply();
  second.write("One,");
  second.end(" two, three.");
  await reaches(page, "done");
  assert.equal((await textOf(page, ".answer")).trim(), "One, two, three.");
});

test("a dead server does not look busy", async (test) => {
  const { page, server } = await open(test, SLOW);
  await say(page, LONG_PROMPT);
  await shows(page, "#activity", "Reading a prompt");
  await server.stop("SIGKILL");
  await shows(page, "#offline", "not answering");
  await shows(page, ".standing", "Waiting for the server");
  await picture(page, "dead");
  assert.equal(await textOf(page, "#activity"), "Not answering.");
  assert.deepEqual(new Set(await page.locator(".figures dd").allTextContents()), new Set(["–"]));
  assert.equal(await page.locator("#progress").evaluate((bar) => bar.value), 0);
  await server.start();
  await hides(page, "#offline");
  await shows(page, ".standing", "Reading a prompt");
});

test("the key form closes when the key is right, or no longer needed", async (test) => {
  const server = await TestServer.start(test, ["--api-key=open sesame"]);
  const page = await visit(test, server.url);
  const enter = async (key) => {
    await page.locator("#key:focus").fill(key);
    await page.keyboard.press("Enter");
  };
  const whileChecking = async (route) => {
    await shows(page, "#unlock", "Checking");
    await route.continue();
  };
  await page.route("**/v1/models", whileChecking);
  await enter("wrong");
  await shows(page, "#unlock", "That key is wrong.");
  await enter("open sesame");
  await hides(page, "#unlock");
  await page.reload();
  await converse(page, "Hello!");

  await server.stop("SIGTERM");
  await server.start(["--api-key=another"]);
  await shows(page, "#unlock", "no longer takes the key");
  await server.stop("SIGTERM");
  await server.start([]);
  await hides(page, "#unlock");
});

test("a full context says to start a new chat", async (test) => {
  const { page } = await open(test, ["--context=160"]);
  await converse(page, "Hello!");
  await makeEndless(page);
  await converse(page, "Go on.");
  await shows(page, ".standing", "filled the model’s context. Start a new chat");
  await say(page, "And then?");
  await shows(page, ".failure", "does not fit the model’s context. Start a new chat");
  assert.doesNotMatch(await textOf(page, "#turns"), /--context/);
  await press(page, "Start a new chat");
  await page.locator("#turns:empty").waitFor();
  assert.equal(await page.locator("#chat-list li").count(), 2);
});
