// A small touch screen.
import assert from "node:assert/strict";
import { test } from "node:test";

import { PHONE, box, button, converse, open, picture, press, reaches, sentBy, shows } from "./support/browser.js";
import { scriptReplies } from "./support/replies.js";

async function assertOnScreen(page, name) {
  const { x, y, width, height } = await button(page, name).boundingBox();
  const screen = page.viewportSize();
  assert.ok(x >= 0 && y >= 0 && x + width <= screen.width && y + height <= screen.height, `${name} is at ${x}, ${y}`);
  const size = await page.evaluate(() => [document.documentElement.scrollWidth, document.documentElement.scrollHeight]);
  assert.deepEqual(size, [screen.width, screen.height]);
}

test("Enter starts a line, and Send and Stop stay on the screen", async (test) => {
  const { page } = await open(test, [], PHONE);
  const nextReply = await scriptReplies(test, page);
  await box(page).tap();
  await page.keyboard.type("One\nTwo");
  await assertOnScreen(page, "Send");
  assert.equal((await sentBy(page, "Send")).messages[0].content, "One\nTwo");
  const reply = await nextReply();
  reply.write(`${"A paragraph of some length. ".repeat(40)}\n\n\`\`\`python\nprint("${"wide ".repeat(40)}")\n\`\`\``);
  await shows(page, "pre", "wide");
  await assertOnScreen(page, "Stop");
  await picture(page, "phone-chat");

  await box(page).fill("line\n".repeat(50));
  await press(page, "Settings");
  await assertOnScreen(page, "Stop");
  await picture(page, "phone-settings");
  // As when the keyboard takes half of the screen.
  await page.setViewportSize({ width: 360, height: 320 });
  await assertOnScreen(page, "Stop");
  await picture(page, "phone-keyboard");
  await button(page, "Stop").tap();
  await reaches(page, "stopped");
  await assertOnScreen(page, "Send");
});

test("the table shows its figures, and the list its chats", async (test) => {
  const { page } = await open(test, [], { ...PHONE, colorScheme: "dark" });
  await converse(page, "Hello!");
  await press(page, "Server");
  await shows(page, "#requests [data-label=Prompt]", "86");
  const rights = await page.locator("#requests td").evaluateAll((cells) => cells.map((cell) => cell.getBoundingClientRect().right));
  assert.equal(rights.filter((right) => right > 0 && right <= PHONE.viewport.width).length, 11);
  await picture(page, "phone-server");

  await press(page, "Chats");
  await press(page, "New chat");
  await page.locator("#turns:empty").waitFor();
  await press(page, "Chats");
  await picture(page, "phone-chats");
  await press(page, "Hello!");
  await shows(page, ".answer", "How can I help");
});
