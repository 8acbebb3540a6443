// Runs the server that DELTAFIN_BINARY names.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";

export const newFolder = () => mkdtempSync(join(tmpdir(), "deltafin-"));
export const removeFolder = (folder) => rmSync(folder, { recursive: true, force: true });

export async function serve(flags) {
  const server = spawn(process.env.DELTAFIN_BINARY, ["serve", ...flags]);
  await once(server, "spawn");
  const kill = async (signal) => {
    if (server.kill(signal)) await once(server, "exit");
  };
  let log = "";
  for await (const line of createInterface(server.stderr)) {
    if (line.startsWith("listening on ")) {
      setImmediate(() => server.stderr.resume());
      return { url: line.split(" ").at(-1), pid: server.pid, kill };
    }
    log += `${line}\n`;
  }
  throw new Error(`the server did not start:\n${log}`);
}

export async function startServer(...flags) {
  const root = newFolder();
  // Without the memo, no test is answered from another's reply.
  const options = ["--model", "k3-mini", "--model-root", root, "--port", "0", "--response-memo-entries", "0"];
  const { url, pid, kill } = await serve([...options, ...flags]);
  const stop = async () => {
    await kill("SIGKILL");
    removeFolder(root);
  };
  return { url, pid, stop };
}
