// A chat's settings: only those that the server has, and what changing them costs.
import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { test } from "node:test";

import { box, converse, hides, open, picture, press, reaches, sentBy, set, setting, shows, textOf } from "./support/browser.js";
import { copyOfModel } from "./support/server.js";

test("changing Thinking or the system prompt in mid-chat warns first, and can be undone", async (test) => {
  const { page } = await open(test);
  const thinking = await setting(page, "Thinking");
  await thinking.selectOption("low");
  await set(page, "System prompt", "You are a helpful assistant.");
  const body = await converse(page, "Hello!");
  assert.equal(body.reasoning_effort, "low");
  assert.deepEqual(body.messages[0], { role: "system", content: "You are a helpful assistant." });
  assert.ok(await page.locator("#reread").isHidden());

  await thinking.selectOption("none");
  await shows(page, "#reread", /Changing Thinking makes the model read this whole chat again, about \d+ tokens/);
  await set(page, "System prompt", "Be brief.");
  await shows(page, "#reread", "the system prompt and Thinking");
  await picture(page, "settings");
  await press(page, "Undo");
  await hides(page, "#reread");
  await converse(page, "Who are you?");
  await shows(page, ".turn:last-child .numbers", /^1\d\d of \d+ prompt tokens reused/);
});

test("Thinking is not offered for a model that can't", async (test) => {
  const model = copyOfModel(test, "mini/qwen-mini");
  const template = "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>{% endfor %}";
  writeFileSync(`${model}/tokenizer_config.json`, JSON.stringify({ eos_token: "<|im_end|>", chat_template: template }));
  const { page, server } = await open(test);
  await (await setting(page, "Thinking")).selectOption("high");
  await converse(page, "Hello!");

  await server.stop("SIGTERM");
  await server.start([`--model=${model}`, "--max-tokens=4"]);
  await hides(page, "#thinking");
  const body = await converse(page, "def add(a, b):");
  assert.equal(body.reasoning_effort, undefined);
  assert.ok(await page.locator("#reread").isHidden());
});

test("sampling is offered when the server has it", async (test) => {
  const { page, server } = await open(test);
  const temperature = await setting(page, "Temperature");
  assert.ok(await temperature.isHidden());
  await server.stop("SIGTERM");
  await server.start(["--sampling", "--max-tokens=30"]);
  await temperature.fill("9");
  assert.equal(await page.getByLabel("Top p").getAttribute("placeholder"), "0.95");
  await box(page).fill("Hello!");
  await press(page, "Send");
  await page.locator("[name=temperature]:focus:invalid").waitFor();
  assert.equal(await page.locator(".turn").count(), 0);

  await temperature.fill("2");
  await set(page, "Top p", "1");
  const first = await converse(page, "Hello!");
  assert.deepEqual([first.temperature, first.top_p], [2, 1]);
  await shows(page, ".numbers", `seed ${first.seed}`);
  const thoughts = await textOf(page, ".thoughts");
  assert.notEqual((await sentBy(page, "Retry")).seed, first.seed);
  await shows(page, ".turn[data-state=done] .version", "2 of 2");

  await set(page, "Seed", String(first.seed));
  await sentBy(page, "Retry");
  await shows(page, ".version", "3 of 3");
  await reaches(page, "done");
  assert.equal(await textOf(page, ".thoughts"), thoughts);
});
