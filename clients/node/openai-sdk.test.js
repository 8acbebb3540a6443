// The openai Node SDK against k3-mini, served by the binary that DELTAFIN_BINARY names.
import assert from "node:assert/strict";
import { after, before, describe, test } from "node:test";

import OpenAI from "openai";
import { zodResponseFormat } from "openai/helpers/zod";
import { z } from "zod";

import { startServer } from "./server.js";

const model = "k3-mini";
const greeting = "Hello! I'm k3-mini. How can I help you today?";
const weather = '{"temperature": 4, "condition": "cloudy"}';
const weatherReport = "The weather in Oslo: temperature 4, condition cloudy.";
const getWeather = {
  name: "get_weather",
  description: "Get the current weather for a city.",
  parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
};

const user = (content) => [{ role: "user", content }];

describe("openai SDK", () => {
  let server, client;

  before(async () => {
    server = await startServer("--max-tokens", "256");
    // A retry would hide a failed request.
    client = new OpenAI({ baseURL: `${server.url}/v1`, apiKey: "unused", maxRetries: 0, timeout: 120_000 });
  }, { timeout: 120_000 });

  after(() => server?.stop());

  test("models", async () => {
    assert.deepEqual((await client.models.list()).data.map(({ id }) => id), [model]);
  });

  test("chat", async () => {
    const { choices: [choice], usage } = await client.chat.completions.create({ model, messages: user("Hello!") });
    assert.deepEqual([choice.message.content, choice.finish_reason], [greeting, "stop"]);
    assert.equal(choice.message.reasoning_content, "The user greets me. I'll answer briefly.");
    assert.deepEqual([usage.prompt_tokens, usage.completion_tokens], [86, 38]);
  });

  test("stream", async () => {
    const stream = await client.chat.completions.create({
      model,
      messages: user("Repeat this: 你好 🙂 café"),
      stream: true,
      stream_options: { include_usage: true },
    });
    const chunks = [];
    for await (const chunk of stream) chunks.push(chunk);
    const last = chunks.pop();
    const choices = chunks.map((chunk) => chunk.choices[0]);
    assert.equal(choices[0].delta.role, "assistant");
    assert.equal(choices.map(({ delta }) => delta.content ?? "").join(""), "你好 🙂 café");
    assert.deepEqual(choices.map((choice) => choice.finish_reason).filter(Boolean), ["stop"]);
    assert.deepEqual([last.choices, last.usage.prompt_tokens, last.usage.completion_tokens], [[], 102, 38]);
  });

  test("stream helper", async () => {
    let streamed = "";
    const stream = client.chat.completions.stream({ model, messages: user("Hello!") });
    stream.on("content", (delta) => (streamed += delta));
    const { choices: [choice] } = await stream.finalChatCompletion();
    assert.deepEqual([streamed, choice.message.content, choice.finish_reason], [greeting, greeting, "stop"]);
  });

  test("tool loop", async () => {
    const tools = [{ type: "function", function: getWeather }];
    const messages = user("What's the weather in Oslo?");
    const first = await client.chat.completions.create({ model, messages, tools });
    const { message, finish_reason } = first.choices[0];
    assert.equal(finish_reason, "tool_calls");
    const calls = message.tool_calls.map((call) => [call.function.name, JSON.parse(call.function.arguments)]);
    assert.deepEqual(calls, [["get_weather", { city: "Oslo" }]]);

    messages.push(message, { role: "tool", tool_call_id: message.tool_calls[0].id, content: weather });
    const { choices: [choice], usage } = await client.chat.completions.create({ model, messages, tools });
    assert.deepEqual([choice.message.content, choice.finish_reason], [weatherReport, "stop"]);
    // The reply came back as it was generated, so its state is reused along with the prompt's.
    assert.ok(usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens, JSON.stringify(usage));
  });

  for (const stream of [false, true]) {
    test(`runTools, stream: ${stream}`, async () => {
      const calls = [];
      const run = (args) => {
        calls.push(args);
        return weather;
      };
      const runner = client.chat.completions.runTools({
        model,
        stream,
        messages: user("What's the weather in Oslo?"),
        tools: [{ type: "function", function: { ...getWeather, function: run, parse: JSON.parse } }],
      });
      assert.equal(await runner.finalContent(), weatherReport);
      assert.deepEqual(calls, [{ city: "Oslo" }]);
    });
  }

  test("parse", async () => {
    const reply = await client.chat.completions.parse({
      model,
      messages: user("Bob is 41 and lives in Leeds."),
      response_format: zodResponseFormat(z.object({ name: z.string(), age: z.int(), city: z.string() }), "person"),
    });
    assert.deepEqual(reply.choices[0].message.parsed, { name: "Bob", age: 41, city: "Leeds" });
  });

  test("a response's stream outlasts a keep-alive in its middle", async (context) => {
    const slow = await startServer("--isa", "scalar", "--threads", "1", "--drafter", "off");
    context.after(slow.stop);
    const input = "Write a Python function to reverse a string.";
    const stream = client.withOptions({ baseURL: `${slow.url}/v1` }).responses.stream({ model, input });
    stream.once("response.reasoning_summary_text.delta", () => {
      process.kill(slow.pid, "SIGSTOP");
      setTimeout(() => process.kill(slow.pid, "SIGCONT"), 10_500);
    });
    assert.match((await stream.finalResponse()).output_text, /def /);
  });

  test("completion", async () => {
    const prompt = "def fibonacci(n):\n";
    const reply = await client.completions.create({ model, prompt, max_tokens: 48, stop: "\n\n" });
    const body = "    a, b = 0, 1\n    for _ in range(n):\n        a, b = b, a + b\n    return a";
    assert.deepEqual(reply.choices.map((choice) => [choice.text, choice.finish_reason]), [[body, "stop"]]);
  });

  test("error", async () => {
    const request = client.chat.completions.create({ model, messages: user("Hello!"), n: 2 });
    await assert.rejects(request, { status: 400, type: "invalid_request_error", param: "n" });
  });

  test("unknown model", async () => {
    const request = client.chat.completions.create({ model: "other", messages: user("Hello!"), stream: true });
    await assert.rejects(request, { status: 404, code: "model_not_found", param: "model" });
  });
});
