// A reply that is under way outlives its tab and its server.
import assert from "node:assert/strict";
import { test } from "node:test";

import { button, converse, hides, open, picture, press, reaches, say, sentBy, shows, textOf, until } from "./support/browser.js";
import { assertUnbroken, grows, makeEndless, stop } from "./support/replies.js";
import { LONG_PROMPT, SLOW } from "./support/server.js";

async function startEndless(test, flags = SLOW) {
  const { page, server } = await open(test, flags);
  await makeEndless(page);
  const body = await say(page, "Hello!");
  const early = await grows(page);
  return { page, server, body, early };
}

test("a reload rejoins a sampled reply, and nothing is written twice", async (test) => {
  const { page, server, body, early } = await startEndless(test, [...SLOW, "--sampling"]);
  await page.reload();
  await shows(page, ".numbers", /\d+ of them replayed/);
  assert.ok((await grows(page)).startsWith(early));
  await stop(page);
  await assertUnbroken(page, server, body);
  assert.equal(await page.locator(".version").count(), 0);
});

test("a reload rejoins a prompt where it has got to", async (test) => {
  const { page, server } = await open(test, SLOW);
  await say(page, LONG_PROMPT);
  await until("two passes are done", async () => (await server.status()).passes.length >= 2);
  const first = (await server.status()).current.id;
  await page.reload();
  await until("it is asked again", async () => (await server.status()).queue.waiting === 1);
  await shows(page, ".standing", "Reading a prompt");
  assert.deepEqual((await server.status()).running.map(({ id }) => id), [first]);
  await stop(page);
  await until("neither attempt runs", async () => {
    const { running, queue } = await server.status();
    return running.length + queue.waiting === 0;
  });
});

test("a reply goes on after the server restarts, even with a reload as well", async (test) => {
  const { page, server, body, early } = await startEndless(test);
  await server.stop("SIGTERM");
  await shows(page, ".standing", "Waiting for the server");
  await server.start();
  await shows(page, ".numbers", /\d+ of them replayed/);
  await grows(page);

  await server.stop("SIGTERM");
  await page.goto("about:blank");
  await server.start();
  await page.goto(server.url);
  assert.ok((await grows(page)).startsWith(early));
  await stop(page);
  await assertUnbroken(page, server, body);
});

test("after kill -9 the text stays while the server writes it again", async (test) => {
  const { page, server, body } = await startEndless(test);
  await server.stop("SIGKILL");
  await shows(page, ".standing", "Waiting for the server");
  const kept = await textOf(page, ".thoughts");
  await server.start();
  assert.ok((await grows(page)).startsWith(kept));
  await stop(page);
  await assertUnbroken(page, server, body);
  assert.equal(await page.locator(".version").count(), 0);
});

test("a reply that the server has lost can be continued from its text", async (test) => {
  // Written fast and written again slowly, so that there is time to choose.
  const { page, server } = await startEndless(test, []);
  await grows(page, 3000);
  await server.stop("SIGKILL");
  await shows(page, ".standing", "Waiting for the server");
  const kept = await textOf(page, ".thoughts");
  await server.start(SLOW);
  await shows(page, ".standing", "The server lost this reply");
  await picture(page, "lost");
  const body = await sentBy(page, "Continue from here");
  assert.equal(body.continue_final_message, true);
  assert.equal(body.messages.at(-1).reasoning_content, kept);
  await server.stop("SIGKILL");
  await server.start([]);
  assert.ok((await grows(page)).startsWith(kept));
});

test("if the server comes back with other settings, what was written stays as a version", async (test) => {
  const { page, server } = await startEndless(test);
  await server.stop("SIGKILL");
  await shows(page, ".standing", "Waiting for the server");
  const kept = await textOf(page, ".thoughts");
  await server.start([...SLOW, "--reasoning-effort=none"]);
  await shows(page, ".version", "2 of 2");
  await press(page, "Earlier version");
  await shows(page, ".version", "1 of 2");
  assert.equal(await textOf(page, ".thoughts"), kept);
});

test("a reply goes on behind a new chat", async (test) => {
  const { page, server, body, early } = await startEndless(test);
  await page.context().unrouteAll();
  await press(page, "New chat");
  await hides(page, ".turn");
  await converse(page, "Who are you?");
  await page.locator("#chat-list .busy", { hasText: "Hello!" }).click();
  await reaches(page, "running");
  assert.ok((await grows(page)).startsWith(early));
  await stop(page);
  await assertUnbroken(page, server, body);
});

test("a second tab shows the reply, takes it over, and a third stops it", async (test) => {
  const { page, server, body } = await startEndless(test);
  const second = await page.context().newPage();
  await second.goto(page.url());
  await grows(second);
  await page.close();
  await shows(second, ".numbers", /\d+ of them replayed/);

  const third = await second.context().newPage();
  await third.goto(second.url());
  await grows(third);
  await stop(third);
  await button(second, "Continue").waitFor();
  assert.deepEqual((await server.status()).running, []);
  await assertUnbroken(third, server, body);
});
