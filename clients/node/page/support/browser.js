// The page, in the Chromium that DELTAFIN_CHROMIUM names. DELTAFIN_SCREENSHOTS names a folder for pictures.
import assert from "node:assert/strict";
import { after, before } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

import { chromium } from "playwright-core";

import { TestServer } from "./server.js";

const PATIENCE_MS = 60_000;
export const DESKTOP = { viewport: { width: 1280, height: 800 } };
export const PHONE = { viewport: { width: 360, height: 640 }, isMobile: true, hasTouch: true };
export const GREETING = "Hello! I'm k3-mini. How can I help you today?";
let browser;

before(async () => {
  browser = await chromium.launch({ executablePath: process.env.DELTAFIN_CHROMIUM, chromiumSandbox: process.getuid() !== 0 });
});
after(() => browser?.close());

// A new profile. The test fails if a page throws, breaks its own policy or asks for anything outside `url`.
export async function visit(test, url, options = DESKTOP) {
  const profile = await browser.newContext(options);
  const faults = [];
  profile.setDefaultTimeout(PATIENCE_MS);
  profile.on("weberror", (error) => faults.push(error.error()));
  profile.on("console", (message) => /Content Security|Trusted/.test(message.text()) && faults.push(message.text()));
  profile.on("request", (request) => request.url().startsWith(url) || faults.push(request.url()));
  test.after(async () => {
    await profile.close();
    assert.deepEqual(faults, []);
  });
  const page = await profile.newPage();
  await page.goto(url);
  return page;
}

// The page of a new server, once that has said what it offers.
export async function open(test, flags = [], options = DESKTOP) {
  const server = await TestServer.start(test, flags);
  const page = await visit(test, server.url, options);
  await page.locator("#model:not(:empty)").waitFor({ state: "attached" });
  return { page, server };
}

export async function until(what, condition) {
  for (const deadline = Date.now() + PATIENCE_MS; !(await condition()); await sleep(50)) {
    assert.ok(Date.now() < deadline, `waited in vain until ${what}`);
  }
}

export const shows = (page, selector, hasText) => page.locator(selector, { hasText }).last().waitFor();
export const hides = (page, selector) => page.locator(selector).waitFor({ state: "hidden" });
export const textOf = (page, selector) => page.locator(selector).last().textContent();
export const button = (page, name) => page.getByRole("button", { name, exact: true });
export const press = (page, name) => button(page, name).last().click();
export const box = (page) => page.locator("#message");
export const reaches = (page, state) => page.locator(`.turn:last-child[data-state=${state}]`).waitFor();

// Presses a button that sends a request, and gives that request's body.
export async function sentBy(page, name) {
  const [request] = await Promise.all([page.waitForRequest("**/chat/completions"), press(page, name)]);
  return request.postDataJSON();
}

export async function say(page, text) {
  await box(page).fill(text);
  const body = await sentBy(page, "Send");
  await shows(page, ".turn:last-child .said", text.slice(0, 40));
  return body;
}

export async function converse(page, text) {
  const body = await say(page, text);
  await reaches(page, "done");
  return body;
}

export async function setting(page, label) {
  if (await page.locator("#settings").isHidden()) await press(page, "Settings");
  return page.getByLabel(label);
}

export async function set(page, label, value) {
  const field = await setting(page, label);
  await field.fill(value);
}

// Until the page has drawn two more answers of /status.
export async function polls(page) {
  for (let count = 0; count < 3; count++) await page.waitForResponse("**/status");
}

// For what this machine's server can't have.
export async function alterStatus(page, change) {
  await page.route("**/status", async (route) => {
    const response = await fetch(route.request().url()).catch(() => null);
    if (!response) return route.abort();
    const json = await response.json();
    change(json);
    await route.fulfill({ json });
  });
}

export async function picture(page, name) {
  const folder = process.env.DELTAFIN_SCREENSHOTS;
  if (folder) await page.screenshot({ path: `${folder}/${name}.png`, fullPage: true });
}
