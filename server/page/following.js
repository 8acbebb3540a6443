// Keeps the end of the conversation in view, until the reader scrolls up. A change of layout never ends that.
import { byId } from "./show.js";

const NEAR_PX = 24;
const pane = byId("pane");
let follows = true;
let lastTop = 0;

function noticeScrolling() {
  if (pane.clientHeight === 0) return;
  const isAtEnd = pane.scrollHeight - pane.scrollTop - pane.clientHeight < NEAR_PX;
  if (isAtEnd) follows = true;
  else if (pane.scrollTop < lastTop) follows = false;
  lastTop = pane.scrollTop;
  byId("latest").hidden = follows;
}

export function keepInView() {
  if (!follows) return;
  pane.scrollTop = pane.scrollHeight;
  lastTop = pane.scrollTop;
}

export function goToEnd() {
  follows = true;
  byId("latest").hidden = true;
  keepInView();
}

pane.addEventListener("scroll", noticeScrolling);
byId("latest").addEventListener("click", goToEnd);
const observer = new ResizeObserver(keepInView);
observer.observe(pane);
observer.observe(byId("turns"));
