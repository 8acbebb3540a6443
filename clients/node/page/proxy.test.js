// Behind nginx, under a path of its own and with nginx's default buffering.
import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { createServer } from "node:net";
import { test } from "node:test";

import { newFolder, removeFolder } from "../server.js";
import { say, shows, until, visit } from "./support/browser.js";
import { assertUnbroken, grows, makeEndless, stop } from "./support/replies.js";
import { LONG_PROMPT, SLOW, TestServer } from "./support/server.js";

async function freePort() {
  const listener = createServer().listen(0, "127.0.0.1");
  await once(listener, "listening");
  const { port } = listener.address();
  await once(listener.close(), "close");
  return port;
}

async function openBehindNginx(test, directives = "") {
  const server = await TestServer.start(test, SLOW);
  const folder = newFolder();
  const address = `127.0.0.1:${await freePort()}`;
  const scratch = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map((kind) => `${kind}_temp_path ${kind};`).join(" ");
  const location = `location /k3/ { proxy_pass ${server.url}/; proxy_set_header Host $http_host; ${directives} }`;
  const http = `http { access_log off; ${scratch} server { listen ${address}; ${location} } }`;
  writeFileSync(`${folder}/nginx.conf`, `daemon off; master_process off; pid nginx.pid; events {} ${http}`);
  const nginx = spawn("nginx", ["-e", "stderr", "-p", folder, "-c", "nginx.conf"], { stdio: "ignore" });
  await once(nginx, "spawn");
  test.after(async () => {
    if (nginx.kill("SIGKILL")) await once(nginx, "exit");
    removeFolder(folder);
  });
  const url = `http://${address}/k3/`;
  await until("nginx listens", () => fetch(url).then(({ ok }) => ok, () => false));
  return { page: await visit(test, url), server };
}

test("a reply streams, and is rejoined after a reload and after the proxy's 502", async (test) => {
  const { page, server } = await openBehindNginx(test);
  await makeEndless(page);
  const body = await say(page, "Hello!");
  await grows(page);
  await page.reload();
  await shows(page, ".numbers", /\d+ of them replayed/);
  await server.stop("SIGTERM");
  await shows(page, "#offline", "not answering");
  await server.start();
  await grows(page);
  await stop(page);
  await assertUnbroken(page, server, body);
});

test("Stop stops, even if the proxy renames requests", async (test) => {
  const { page, server } = await openBehindNginx(test, "proxy_set_header X-Request-Id $request_id;");
  await say(page, LONG_PROMPT);
  await shows(page, ".standing", "Reading a prompt");
  await stop(page);
  assert.deepEqual((await server.status()).running, []);
});
