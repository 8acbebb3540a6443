// Calling the server. Its key lasts as long as the tab.

// The server is never silent for more than 10 s, so after this the connection is dead.
const SILENCE_MS = 45_000;

let key = sessionStorage.getItem("key");

export const hasKey = () => key !== null;

export function setKey(checked) {
  key = checked;
  sessionStorage.setItem("key", key);
}

export class ApiError extends Error {
  constructor(error, status) {
    super(error?.message ?? `the server answered ${status}`);
    this.code = error?.code;
    this.status = status;
  }
}

export async function call(path, options = {}) {
  const authorization = key ? { authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { ...options, headers: { ...authorization, ...options.headers } });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new ApiError(body?.error, response.status);
}

// The chunks of a streamed reply. It throws if the stream fails, breaks off or falls silent.
export async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const watchdog = setTimeout(() => reader.cancel(), SILENCE_MS);
    const { value, done } = await reader.read().finally(() => clearTimeout(watchdog));
    if (done) throw new Error("the reply broke off");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ApiError(chunk.error);
      yield chunk;
    }
  }
}
