// A server that lasts as long as one test, and can be started again with the same address and saved states.
import { cpSync } from "node:fs";
import { join } from "node:path";

import { newFolder, removeFolder, serve } from "../../server.js";

// At this pace, a long prompt or an endless reply outlasts any test.
export const SLOW = ["--isa=scalar", "--drafter=off", "--prefill-chunk=64"];
// On one line, since a browser is filled a line at a time.
export const LONG_PROMPT = Array.from({ length: 3000 }, (_, line) => `value_${line} = ${line % 97}`).join("; ");

export function copyOfModel(test, name) {
  const folder = newFolder();
  test.after(() => removeFolder(folder));
  cpSync(join(process.env.DELTAFIN_CHECKOUT, name), folder, { recursive: true });
  return folder;
}

export class TestServer {
  #root = newFolder();
  #port = 0;
  #flags;
  #process;

  static async start(test, flags) {
    const server = new TestServer();
    test.after(async () => {
      await server.stop("SIGKILL");
      removeFolder(server.#root);
    });
    await server.start(flags);
    return server;
  }

  async start(flags = this.#flags) {
    this.#flags = flags;
    this.#process = await serve([`--model-root=${this.#root}`, `--port=${this.#port}`, "--threads=1", "--device=cpu", ...flags]);
    this.url = this.#process.url;
    this.#port = new URL(this.url).port;
  }

  async stop(signal) {
    await this.#process?.kill(signal);
  }

  signal(name) {
    process.kill(this.#process.pid, name);
  }

  async status() {
    const response = await fetch(`${this.url}/status`);
    return response.json();
  }

  post(path, body, headers = {}) {
    return fetch(`${this.url}${path}`, { method: "POST", body: JSON.stringify(body), headers });
  }

  // Keeps the model busy, until the function that it gives is called.
  async occupy() {
    const response = await this.post("/v1/completions", { prompt: LONG_PROMPT, stream: true });
    // A body that nobody reads is closed when it is collected.
    const ended = response.text().catch(() => "");
    return async () => {
      await this.post("/v1/cancel", { id: response.headers.get("x-deltafin-id") });
      await ended;
    };
  }
}
