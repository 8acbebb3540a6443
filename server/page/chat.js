// The page's entry: what the user can ask of a chat, and drawing it when anything changes.
import "./key.js";
import "./live.js";
import "./requests.js";
import { addTurn, continueFromText, hasReply, isLeaf, onChange, pathOf, titleOf } from "./chats.js";
import { onSend, refuse, showComposer } from "./composer.js";
import { currentChat } from "./current.js";
import { goToEnd, keepInView } from "./following.js";
import { isComposing, isTouch } from "./keyboard.js";
import { showList, startNewChat } from "./list.js";
import { MOST_REPLIES, adoptOrphans, hasReplies, isUnderWay, runningTurns, start, stop } from "./replies.js";
import { areSettingsValid, optionsOf, showSettings, showsMarks } from "./settings.js";
import { byId, setChildren, setText } from "./show.js";
import { onStatus, poll } from "./status.js";
import { turnView } from "./turn.js";

let views = new Map();
let shownChat = null;
let isDrawDue = false;

const shownRunning = () => pathOf(currentChat()).find((turn) => turn.state === "running");

function obstacle() {
  if (shownRunning()) return "A reply is under way. Wait for it, stop it, or start a new chat.";
  if (runningTurns().length >= MOST_REPLIES) return `${MOST_REPLIES} replies are under way. Wait for one, or stop it.`;
  return "";
}

function mayStart() {
  refuse(obstacle());
  return !obstacle() && areSettingsValid();
}

function ask(parent, message) {
  if (!mayStart()) return false;
  const chat = currentChat();
  start(addTurn(chat, parent, message, optionsOf(chat)));
  goToEnd();
  return true;
}

// The same request, so the server goes on from what it has. One that met its limit would only meet it again.
function resume(turn) {
  if (!mayStart()) return;
  if (turn.state === "done") {
    continueFromText(turn);
    turn.options.max_tokens = optionsOf(currentChat()).max_tokens;
  }
  start(turn);
  goToEnd();
}

// A turn with nothing to keep needs no second version.
function retry(turn) {
  if (hasReply(turn) || !isLeaf(turn)) return ask(turn.parent, turn);
  if (!mayStart()) return;
  turn.options = optionsOf(currentChat());
  turn.figures = {};
  start(turn);
  goToEnd();
}

const actions = { resend: (turn, message) => ask(turn.parent, message), resume, retry, newChat: startNewChat };

function draw() {
  isDrawDue = false;
  const chat = currentChat();
  const path = pathOf(chat);
  views = new Map(path.map((turn) => [turn, views.get(turn) ?? turnView(turn, actions)]));
  setChildren(byId("turns"), Array.from(views.values(), (view) => view.root));
  views.forEach((view) => view.update(showsMarks()));
  byId("pane").ariaBusy = String(path.some(isUnderWay));
  setText(byId("chat-title"), titleOf(chat));
  showList(chat);
  showSettings(chat);
  showComposer(chat, shownRunning() !== undefined);
  if (chat !== shownChat) goToEnd();
  shownChat = chat;
  keepInView();
}

function drawSoon() {
  // At once for another chat, or the next key would save the last one's text as its draft.
  if (location.hash !== `#${shownChat.id}`) queueMicrotask(draw);
  else if (!isDrawDue) requestAnimationFrame(draw);
  isDrawDue = true;
}

function stopShown() {
  const turn = shownRunning();
  if (turn) stop(turn);
}

onSend((message) => ask(pathOf(currentChat()).at(-1)?.id, message));
byId("stop").addEventListener("click", (event) => {
  // Stop takes Send's place, so the second half of a double click would land on it.
  if (event.detail < 2) stopShown();
});
document.addEventListener("keydown", (event) => {
  const isInSettings = byId("settings").contains(event.target);
  if (event.key === "Escape" && !isComposing(event) && !event.defaultPrevented && !isInSettings) stopShown();
});

draw();
onChange(drawSoon);
onStatus(drawSoon);
byId("chat").inert = false;
byId("message").disabled = false;
if (!isTouch()) byId("message").focus();
poll(hasReplies);
adoptOrphans();
