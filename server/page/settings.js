// A chat's settings: the form, the fields that they give a request, and what changing them costs.
import { changed, deleteChat, hasReply, pathOf, saveChat, titleOf, turnsOf } from "./chats.js";
import { currentChat } from "./current.js";
import { exportJson, exportMarkdown } from "./export.js";
import { stop } from "./replies.js";
import { byId, count, setText } from "./show.js";
import { server } from "./status.js";

const form = byId("settings");
const lastAnswered = (chat) => pathOf(chat).findLast(hasReply);
const numberOr = (text, fallback) => (text === "" ? fallback : Number(text));

export const showsMarks = () => byId("marks").checked;

function setOpen(isOpen) {
  form.hidden = !isOpen;
  byId("show-settings").ariaExpanded = String(isOpen);
}

// Opens the form at a bad value, if there is one.
export function areSettingsValid() {
  if (form.checkValidity()) return true;
  setOpen(true);
  return form.reportValidity();
}

// Only what the server has. Before it has said, what was set is sent, and at worst has no effect.
export function optionsOf({ settings }) {
  const model = server.last?.model;
  const options = { system: settings.system, max_tokens: numberOr(settings.max_tokens) };
  if (!model || model.reasoning_effort) options.reasoning_effort = settings.effort || undefined;
  if (!model || model.sampling) {
    options.temperature = numberOr(settings.temperature);
    options.top_p = numberOr(settings.top_p);
    // Ours, since a sampled reply can be rejoined only by its seed.
    options.seed = numberOr(settings.seed, crypto.getRandomValues(new Uint32Array(1))[0]);
  }
  return options;
}

// Both stand at the start of the prompt, so no saved state outlives a change of either.
function showRereading(chat) {
  const last = lastAnswered(chat);
  const usual = server.last?.model.reasoning_effort;
  const changes = [];
  if (last && last.options.system !== chat.settings.system) changes.push("the system prompt");
  if (last && usual && (last.options.reasoning_effort ?? usual) !== (chat.settings.effort || usual)) changes.push("Thinking");
  byId("reread").hidden = changes.length === 0;
  if (changes.length === 0) return;
  const { prompt, tokens = 0 } = last.figures;
  const length = prompt ? `, about ${count(prompt + tokens)} tokens` : "";
  setText(byId("reread-why"), `Changing ${changes.join(" and ")} makes the model read this whole chat again${length}.`);
}

function showOffers({ reasoning_effort: effort, sampling }) {
  byId("thinking").hidden = !effort;
  setText(byId("default-effort"), `default (${effort})`);
  for (const label of form.querySelectorAll(".sampling")) {
    label.hidden = !sampling;
    label.control.disabled = !sampling;
  }
  // The server's are 32-bit, and would show as 0.949999988.
  for (const name of ["temperature", "top_p"]) form.elements[name].placeholder = sampling ? Number(sampling[name].toFixed(4)) : "";
}

function setValue(field, value) {
  if (field.value !== value) field.value = value;
}

export function showSettings(chat) {
  setValue(byId("name"), chat.title);
  for (const [name, value] of Object.entries(chat.settings)) setValue(form.elements[name], value);
  if (server.last) showOffers(server.last.model);
  showRereading(chat);
}

form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("input", ({ target }) => {
  const chat = currentChat();
  if (target.id === "name") chat.title = target.value;
  if (target.name) chat.settings[target.name] = target.value;
  saveChat(chat);
});
byId("show-settings").addEventListener("click", () => setOpen(form.hidden));
byId("undo-settings").addEventListener("click", () => {
  const chat = currentChat();
  const { system, reasoning_effort: effort = "" } = lastAnswered(chat).options;
  Object.assign(chat.settings, { system, effort });
  saveChat(chat);
});

byId("marks").checked = localStorage.getItem("marks") === "true";
byId("marks").addEventListener("change", () => {
  localStorage.setItem("marks", showsMarks());
  changed();
});

byId("export-markdown").addEventListener("click", () => exportMarkdown(currentChat()));
byId("export-json").addEventListener("click", () => exportJson(currentChat()));
byId("delete").addEventListener("click", () => {
  const chat = currentChat();
  if (!confirm(`Delete “${titleOf(chat)}” and all its replies? This can't be undone.`)) return;
  turnsOf(chat).forEach(stop);
  deleteChat(chat);
  setOpen(false);
});
