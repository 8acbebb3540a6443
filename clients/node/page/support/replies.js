// Replies that end only when a test says so.
import assert from "node:assert/strict";
import { on, once } from "node:events";
import { createServer } from "node:http";
import { json } from "node:stream/consumers";

import { press, reaches, textOf, until } from "./browser.js";

// Without its tags and stop tokens, k3-mini reasons for ever. The penalty keeps the text from repeating.
const ENDLESS = { logit_bias: { 3841: -100, 3842: -100, 3843: -100, 3844: -100 }, frequency_penalty: 0.5 };

export async function makeEndless(page) {
  await page.context().route("**/chat/completions", (route) => {
    const body = { max_tokens: 60_000, ...route.request().postDataJSON(), ...ENDLESS };
    return route.continue({ postData: JSON.stringify(body) });
  });
}

// Waits for more reasoning than is shown now, and gives all of it.
export async function grows(page, characters = 60) {
  const before = await textOf(page, ".thoughts");
  await until("the reply grows", async () => (await textOf(page, ".thoughts")).length > before.length + characters);
  return textOf(page, ".thoughts");
}

export async function stop(page) {
  await press(page, "Stop");
  await reaches(page, "stopped");
}

// The reasoning shown must be the start of what the request gives in one go.
export async function assertUnbroken(page, server, body) {
  const shown = await textOf(page, ".thoughts");
  // Asking for scores keeps the memo out of it.
  const response = await server.post("/v1/chat/completions", { ...body, ...ENDLESS, logprobs: true, top_logprobs: 1 });
  let written = "";
  let rest = "";
  for await (const piece of response.body.pipeThrough(new TextDecoderStream())) {
    const events = (rest + piece).split("\n\n");
    rest = events.pop();
    for (const event of events) written += JSON.parse(event.slice("data:".length)).choices[0].delta.reasoning_content ?? "";
    if (written.length >= shown.length) break;
  }
  assert.equal(shown, written.slice(0, shown.length));
}

// Takes the model's place. The function that it gives waits for the page's next request.
export async function scriptReplies(test, page) {
  const server = createServer().listen(0, "127.0.0.1");
  const requests = on(server, "request");
  await once(server, "listening");
  test.after(() => server.close().closeAllConnections());
  await page.route("**/chat/completions", (route) => route.continue({ url: `http://127.0.0.1:${server.address().port}/` }));
  return async () => {
    const [request, response] = (await requests.next()).value;
    const body = await json(request);
    const send = (chunk) => response.write(`data: ${JSON.stringify(chunk)}\n\n`);
    response.writeHead(200, { "content-type": "text/event-stream", "x-deltafin-id": "scripted" }).flushHeaders();
    return {
      body,
      think: (text) => send({ choices: [{ delta: { reasoning_content: text } }] }),
      write: (content) => send({ choices: [{ delta: { content } }] }),
      fail(message) {
        send({ error: { message, code: "model_error" } });
        response.end();
      },
      end(content = "") {
        send({ choices: [{ delta: { content }, finish_reason: "stop" }] });
        response.end("data: [DONE]\n\n");
      },
    };
  };
}
