// The page at /, in the Chromium that DELTAFIN_CHROMIUM names. DELTAFIN_SCREENSHOTS names a folder for pictures.
import assert from "node:assert/strict";
import { after, before, test } from "node:test";

import { chromium } from "playwright-core";

import { startServer } from "./server.js";

const greeting = "Hello! I'm k3-mini. How can I help you today?";
const longPrompt = (lines) => Array.from({ length: lines }, (_, line) => `value_${line} = ${line % 97}`).join("\n");
let browser;

before(async () => {
  browser = await chromium.launch({ executablePath: process.env.DELTAFIN_CHROMIUM, chromiumSandbox: process.getuid() !== 0 });
});
after(() => browser?.close());

// Fails the test if the page throws, breaks its own policy or asks another host for anything.
async function open(context, flags, options = {}) {
  const [server, page, faults] = [await startServer(...flags), await browser.newPage(options), []];
  page.on("pageerror", (error) => faults.push(error));
  page.on("console", (message) => /Content Security|Trusted/.test(message.text()) && faults.push(message.text()));
  page.on("request", (request) => request.url().startsWith(server.url) || faults.push(request.url()));
  context.after(async () => {
    await Promise.all([page.close(), server.stop()]);
    assert.deepEqual(faults, []);
  });
  await page.goto(server.url);
  return { page, server };
}

const shows = (page, selector, hasText) => page.locator(selector, { hasText }).last().waitFor();
const idle = (page) => page.locator("#send:enabled").waitFor();

async function say(page, text) {
  await page.getByLabel("Message").fill(text);
  await page.keyboard.press("Enter");
}

async function picture(page, name) {
  const folder = process.env.DELTAFIN_SCREENSHOTS;
  if (folder) await page.screenshot({ path: `${folder}/${name}.png`, fullPage: true });
}

test("a chat streams by keyboard alone, and its figures follow", async (context) => {
  const flags = ["--expert-cache=3M", "--drafter=dspark", "--draft-width=5"];
  const { page } = await open(context, flags, { viewport: { width: 1200, height: 760 } });
  await shows(page, "#caveat", "not Kimi K3");
  for (const key of ["Tab", "Tab", ..."Hello!", "Enter"]) await page.keyboard.press(key);
  await shows(page, ".answer", greeting);
  await shows(page, "details", "The user greets me.");
  await idle(page);

  const marked = () => page.locator(".drafted").first().evaluate((span) => getComputedStyle(span).textDecorationLine);
  assert.equal(await marked(), "none");
  for (const key of ["Tab", "Tab", "Tab", "Tab", "Space"]) await page.keyboard.press(key);
  assert.equal(await marked(), "underline");

  await say(page, "Write a Python function to reverse a string.");
  await shows(page, "#requests tr:nth-child(2)", "stop");
  const [prompt, reused] = (await page.locator("#requests tr").first().locator("td").allTextContents()).slice(3).map(Number);
  assert.ok(reused > 86 && prompt > reused, `${reused} of ${prompt}`);
  assert.doesNotMatch(await page.locator("#recent").textContent(), /Hello|Python/);
  for (const figure of ["#speed", "#hits", "#accepted"]) await shows(page, figure, /^[1-9]/);
  await shows(page, "#drives", /of [\d.]+ GB\/s/);
  await shows(page, "#memory", "expert cache 3 MiB");
  await shows(page, "#passes", /attention \d+%/);

  const background = () => page.evaluate(() => getComputedStyle(document.body).backgroundColor);
  const light = await background();
  await picture(page, "light");
  await page.emulateMedia({ colorScheme: "dark" });
  assert.notEqual(await background(), light);
  await page.setViewportSize({ width: 340, height: 700 });
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 340);
  await picture(page, "phone");
});

test("a wait is explained, and can be stopped", async (context) => {
  const { page, server } = await open(context, ["--parallel=1", "--isa=scalar", "--state-memory=0", "--state-disk=0"], { colorScheme: "dark" });
  const other = new AbortController();
  const body = JSON.stringify({ prompt: longPrompt(200), stream: true });
  const busy = await fetch(`${server.url}/v1/completions`, { method: "POST", body, signal: other.signal });
  await say(page, longPrompt(120));
  await shows(page, "#why", "In the queue, with 1 waiting in all and 1 running");
  assert.ok(busy.ok);
  other.abort();
  await shows(page, "#why", /^Reading a prompt of \d+ tokens: \d+%, layer \d of 8, about .+ left/);
  await picture(page, "waiting");
  await page.getByRole("button", { name: "Stop" }).click();
  await shows(page, "#requests tr:nth-child(2)", "cancelled");
  await shows(page, "#activity", "Idle");
  assert.equal(await page.getByLabel("Message").inputValue(), longPrompt(120));
  await server.stop();
  await shows(page, "#offline", "not answering");
});

test("requests that share the model are all shown, and Stop stops only its own", async (context) => {
  const { page, server } = await open(context, ["--isa=scalar"]);
  const body = JSON.stringify({ prompt: longPrompt(300), stream: true });
  const busy = await fetch(`${server.url}/v1/completions`, { method: "POST", body });
  await say(page, `# Mine\n${longPrompt(100)}`);
  await shows(page, "#why", /^Reading a prompt.*shares the model with 1 more/);
  await shows(page, "#running", /^2 of \d+/);
  assert.equal(await page.locator("#activity li").count(), 2);
  await picture(page, "sharing");
  await page.getByRole("button", { name: "Stop" }).click();
  await shows(page, "#requests tr", "cancelled");
  await shows(page, "#running", /^1 of \d+/);
  await busy.body.cancel();
});

test("a key is asked for, and kept for the tab", async (context) => {
  const { page } = await open(context, ["--api-key=open sesame"]);
  for (const [key, selector, outcome] of [["wrong", "#key-problem", "wrong"], ["open sesame", "#model", "k3-mini"]]) {
    await page.locator("#key:focus").fill(key);
    await page.keyboard.press("Enter");
    await shows(page, selector, outcome);
  }
  await page.reload();
  await say(page, "Hello!");
  await shows(page, ".answer", greeting);
});

test("markup from the model, the user or the server stays text", async (context) => {
  const markup = '<img src="x" onerror="throw 1"><b>&amp;</b>';
  const { page } = await open(context, [`--served-model-name=${markup}`]);
  const chunks = [{ reasoning_content: markup }, { content: markup }].map((delta) => ({ choices: [{ delta, drafted: true }] }));
  const body = [...chunks, { error: { message: markup } }].map((chunk) => `data: ${JSON.stringify(chunk)}\n\n`).join("");
  await page.route("**/chat/completions", (route) => route.fulfill({ body }));
  await say(page, markup);
  for (const selector of ["#model", ".user", "details", ".answer", ".failure"]) await shows(page, selector, markup);
  assert.equal(await page.locator("b, img[src=x]").count(), 0);
});
