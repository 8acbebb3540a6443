// The figures beside a reply, and the dashboard.
import assert from "node:assert/strict";
import { test } from "node:test";

import { GREETING, alterStatus, box, converse, open, picture, polls, reaches, say, sentBy, set, shows, textOf } from "./support/browser.js";
import { grows, makeEndless, stop } from "./support/replies.js";
import { SLOW, copyOfModel } from "./support/server.js";

const GIB = 2 ** 30;
const newestCell = (page, label) => page.locator(`#requests tr:first-child [data-label="${label}"]`).textContent();

test("a chat runs by keyboard, and its figures follow", async (test) => {
  const { page } = await open(test, ["--expert-cache=3M", "--drafter=dspark", "--draft-width=5"]);
  await shows(page, "#caveat", "not Kimi K3");
  await page.keyboard.type("Hello!\n");
  await shows(page, ".turn[data-state=done]", GREETING);
  await shows(page, ".numbers", /^0 of 86 prompt tokens reused · 38 tokens · [\d.,]+ tokens\/s$/);
  await page.keyboard.type("Write a Python function to reverse a string.\n");
  await shows(page, "#requests tr:nth-child(2)", "stop");
  await shows(page, ".turn:nth-child(2) .numbers", /^123 of 154 prompt tokens reused.*tokens\/s$/);
  assert.deepEqual([await newestCell(page, "Prompt"), await newestCell(page, "Reused")], ["154", "123"]);
  assert.doesNotMatch(await textOf(page, "#recent"), /Hello|Python/);
  for (const figure of ["#speed", "#hits", "#accepted"]) await shows(page, figure, /^[1-9]/);
  await shows(page, "#memory", "expert cache 3 MiB");
  await shows(page, "#passes", /attention \d+%/);
  await picture(page, "page");

  await page.keyboard.type("One");
  await page.keyboard.press("Shift+Enter");
  assert.equal(await box(page).inputValue(), "One\n");
  const background = () => page.evaluate(() => getComputedStyle(document.body).backgroundColor);
  const light = await background();
  await page.emulateMedia({ colorScheme: "dark" });
  assert.notEqual(await background(), light);
  await picture(page, "dark");
});

test("a reply shows its speed and time left, and replayed tokens are no part of a speed", async (test) => {
  const { page, server } = await open(test, SLOW);
  await makeEndless(page);
  await set(page, "Most tokens", "50000");
  await say(page, "Hello!");
  await shows(page, ".standing", /^Writing a reply: \d+ tokens so far\. At most .+ left\./);
  await shows(page, ".numbers", /prompt tokens reused · \d+ tokens · [\d.]+ tokens\/s/);
  await stop(page);
  await sentBy(page, "Continue");
  await grows(page);
  await stop(page);

  await shows(page, "#requests tr:nth-child(2)", "cancelled");
  const [request] = (await server.status()).requests;
  const written = request.completion_tokens - request.replayed_tokens;
  const speed = ((written - 1) / request.decode_seconds).toLocaleString("en", { maximumSignificantDigits: 3 });
  assert.ok(request.replayed_tokens > 0);
  assert.equal(await newestCell(page, "Tokens/s"), speed);
  await shows(page, ".numbers", `${request.replayed_tokens.toLocaleString("en")} of them replayed · ${speed} tokens/s`);
});

test("a reply from the memo has no speed, and the table can be selected", async (test) => {
  const { page } = await open(test);
  await converse(page, "Hello!");
  await page.locator("#requests tr").selectText();
  const selection = () => page.evaluate(() => getSelection().toString());
  const selected = await selection();
  assert.match(selected, /chat\s+stop\s+86/);
  await page.getByRole("button", { name: "Retry" }).dispatchEvent("click");
  await shows(page, "#requests tr", "from the memo");
  await polls(page);
  assert.equal(await selection(), selected);

  await reaches(page, "done");
  assert.equal(await newestCell(page, "Tokens/s"), "–");
  assert.equal(await textOf(page, ".numbers"), "86 of 86 prompt tokens reused · 38 tokens, 38 of them replayed");
});

test("several drives and an int8 trunk are shown", async (test) => {
  const [model, ...drives] = [1, 2, 3].map(() => copyOfModel(test, "mini/k3-mini"));
  const { page } = await open(test, [`--model=${model}`, ...drives.map((drive) => `--drive=${drive}`), "--spine=int8", "--expert-cache=0"]);
  await shows(page, "#caveat", "rounded to int8");
  await converse(page, "Hello!");
  await shows(page, "#drives .bar", /of [\d.]*[1-9][\d.]* GB\/s/);
  const paths = await page.locator("#drives .bar").evaluateAll((bars) => bars.map(({ title }) => title));
  // The last is our own folder, which has the int8 trunk.
  assert.deepEqual(paths.slice(0, -1), [model, ...drives]);
  await picture(page, "drives");
});

test("a GPU has its own part of the memory plan", async (test) => {
  const { page } = await open(test);
  await alterStatus(page, (status) => {
    status.model.processors = "NVIDIA H100 80GB HBM3";
    const parts = { trunk: 60, expert_cache: 8, working: 4 };
    status.memory.push(...Object.entries(parts).map(([part, size]) => ({ place: "gpu", part, bytes: size * GIB })));
  });
  await shows(page, "#model", "on NVIDIA H100");
  await shows(page, "#memory .bar:first-child", /^GPU72 GiBtrunk 60 GiBexpert cache 8 GiBworking 4 GiB$/);
  await picture(page, "gpu");
});
