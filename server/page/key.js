// The form that asks for the key. It is open for just as long as the server refuses us.
import { call, hasKey, setKey } from "./api.js";
import { byId, setText } from "./show.js";
import { onStatus, refresh, server } from "./status.js";

const PATIENCE_MS = 10_000;
const form = byId("unlock");
const field = byId("key");
const problem = byId("key-problem");

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const key = field.value;
  setText(problem, "Checking…");
  try {
    await call("v1/models", { headers: { authorization: `Bearer ${key}` }, signal: AbortSignal.timeout(PATIENCE_MS) });
  } catch (error) {
    setText(problem, error.status === 401 ? "That key is wrong." : "The server did not answer, so the key is not checked.");
    field.select();
    return;
  }
  setKey(key);
  await refresh();
});

onStatus((status) => {
  if (server.isLocked && form.hidden) {
    setText(problem, hasKey() ? "The server no longer takes the key that you gave." : "");
    form.hidden = false;
    // Taking the focus from a message would put the rest of it in the key.
    if (!byId("message").value) field.focus();
  } else if (status && !form.hidden) {
    if (form.contains(document.activeElement)) byId("message").focus();
    form.hidden = true;
    field.value = "";
  }
});
