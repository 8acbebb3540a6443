// Pasting, dropping and attaching images.
import assert from "node:assert/strict";
import { test } from "node:test";

import { DESKTOP, box, button, converse, open, picture, press, reaches, say, sentBy, shows, textOf } from "./support/browser.js";
import { scriptReplies } from "./support/replies.js";

const partOf = (url) => ({ type: "image_url", image_url: { url } });
const fileOf = (name, url) => ({ name, mimeType: url.match(/^data:(.*);/)[1], buffer: Buffer.from(url.split(",")[1], "base64") });

async function openWith(test, images) {
  const flags = images ? [`--model=${process.env.DELTAFIN_CHECKOUT}/fixtures/vision-tiny`, "--max-tokens=8"] : [];
  const { page } = await open(test, flags, { ...DESKTOP, permissions: ["clipboard-read", "clipboard-write"] });
  return page;
}

// Gives a `data:` URL.
function paint(page, colour, type) {
  const draw = ([fillStyle, type]) => {
    const canvas = document.createElement("canvas");
    Object.assign(canvas.getContext("2d"), { fillStyle }).fillRect(0, 0, canvas.width, canvas.height);
    return canvas.toDataURL(type);
  };
  return page.evaluate(draw, [colour, type]);
}

async function attach(page, ...files) {
  const [chooser] = await Promise.all([page.waitForEvent("filechooser"), press(page, "Attach")]);
  await chooser.setFiles(files);
}

async function drop(page, { name, mimeType, buffer }) {
  const transfer = ([name, type, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], name, { type }));
    return data;
  };
  const dataTransfer = await page.evaluateHandle(transfer, [name, mimeType, [...buffer]]);
  await page.dispatchEvent("#pane", "drop", { dataTransfer });
}

async function paste(page, { buffer }) {
  const copy = (bytes) => {
    const image = new Blob([new Uint8Array(bytes)], { type: "image/png" });
    return navigator.clipboard.write([new ClipboardItem({ "image/png": image })]);
  };
  await page.evaluate(copy, [...buffer]);
  await box(page).press("ControlOrMeta+V");
}

const attached = (page, count) => page.locator(`#attached .thumbnail:nth-child(${count}):last-child img[src]`).waitFor();

test("attached, dropped and pasted images outlive a reload, and go with every later turn", async (test) => {
  const page = await openWith(test, true);
  const nextReply = await scriptReplies(test, page);
  const jpeg = await paint(page, "tomato", "image/jpeg");
  const webp = await paint(page, "teal", "image/webp");
  const png = await paint(page, "gold", "image/png");
  await attach(page, fileOf("photo.jpg", jpeg), fileOf("mistake.png", png));
  await attached(page, 2);
  await press(page, "Remove mistake.png");
  await attached(page, 1);
  await drop(page, fileOf("dropped.webp", webp));
  await attached(page, 2);
  await paste(page, fileOf("pasted.png", png));
  await attached(page, 3);
  await page.reload();
  await attached(page, 3);
  await picture(page, "images-attached");
  // The clipboard encodes an image anew.
  const pasted = await page.locator("#attached img").last().getAttribute("src");
  assert.match(pasted, /^data:image\/png;base64,/);

  const message = { role: "user", content: [partOf(jpeg), partOf(webp), partOf(pasted), { type: "text", text: "Which colours?" }] };
  assert.deepEqual((await say(page, "Which colours?")).messages, [message]);
  (await nextReply()).end("Red, green and yellow.");
  await reaches(page, "done");
  assert.equal(await page.locator("#attached img").count(), 0);
  await page.reload();
  assert.deepEqual((await say(page, "Sure?")).messages[0], message);
  assert.deepEqual(await page.locator(".user img").evaluateAll((all) => all.map((image) => image.naturalWidth)), [300, 300, 300]);
  await picture(page, "images-sent");
});

test("an image may be the whole message, and an edit can take one out", async (test) => {
  const page = await openWith(test, true);
  const nextReply = await scriptReplies(test, page);
  const first = await paint(page, "tomato", "image/png");
  const second = await paint(page, "teal", "image/png");
  await attach(page, fileOf("first.png", first), fileOf("second.png", second));
  await attached(page, 2);
  assert.deepEqual((await sentBy(page, "Send")).messages[0].content, [partOf(first), partOf(second)]);
  (await nextReply()).fail("the first image is too large");
  await press(page, "Edit");
  await press(page, "Remove first.png");
  assert.deepEqual((await sentBy(page, "Send edit")).messages[0].content, [partOf(second)]);
});

test("the model reads an image once, however long the chat goes on", async (test) => {
  const page = await openWith(test, true);
  await attach(page, fileOf("photo.jpg", await paint(page, "tomato", "image/jpeg")));
  await attached(page, 1);
  await converse(page, "Which colour?");
  await shows(page, ".numbers", /^0 of \d+ prompt tokens reused/);
  const first = Number((await textOf(page, ".numbers")).match(/of (\d+)/)[1]);
  await converse(page, "Sure?");
  await shows(page, ".turn:last-child .numbers", /reused/);
  assert.ok(parseInt(await textOf(page, ".numbers")) > first - 40);
});

test("a file that won't do is named, and the others are kept", async (test) => {
  const page = await openWith(test, true);
  const good = fileOf("good.png", await paint(page, "teal", "image/png"));
  const cut = { ...good, name: "cut.png", buffer: good.buffer.subarray(0, 20) };
  const huge = { ...good, name: "huge.png", buffer: Buffer.alloc(21 * 2 ** 20) };
  await attach(page, { ...good, name: "paper.pdf", mimeType: "application/pdf" }, cut, huge, good);
  await shows(page, "#refusal", /^paper\.pdf is not a PNG.* cut\.png is damaged\. huge\.png is larger than 20 MiB\.$/);
  await attached(page, 1);
});

test("a model without images offers no Attach, and says why it takes none", async (test) => {
  const page = await openWith(test, false);
  assert.ok(await button(page, "Attach").isHidden());
  await drop(page, fileOf("photo.png", await paint(page, "teal", "image/png")));
  await shows(page, "#refusal", "takes no images");
  assert.equal(await page.locator("#attached img").count(), 0);
});
