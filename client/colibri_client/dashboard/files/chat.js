// The chat: which conversation is shown, and what its controls do.

import { answerTo, answerUnderWay, stop } from "./answering.js";
import { hasAttachments, takeAttachments } from "./attachments.js";
import { copy, download } from "./clipboard.js";
import { addMessage, asMarkdown, continuationOf, newConversation, pathTo, rename, shownMessages, titleOf, versionsOf } from "./conversation.js";
import { byId, fill } from "./dom.js";
import { showHistory, startHistory } from "./history.js";
import { forTab } from "./settings.js";
import { conversations, load, save, store } from "./store.js";
import { goToEnd, messageAt, showTranscript, viewOf } from "./transcript.js";

const DRAW_MS = 50; // at least, between drawings of an answer: the browser shares its cores with the model
const PROBLEMS = {
  full: "The browser's storage is full, so what is new is not saved. Delete older conversations, or download this one before you leave.",
  unavailable: "The browser won't let this page store anything, so a conversation lasts only as long as the page. Download one to keep it.",
};
const [chat, prompt, title] = [byId("chat"), byId("prompt"), byId("title")];
const hasKeyboard = matchMedia("not (pointer: coarse)"); // on a phone, focus would raise the keys over the messages

let current = newConversation();
let page; // what `startChat` was given
let [progress, timer, drawMs] = [undefined, undefined, 0];

const draftName = () => `draft ${current.messages.length ? current.id : "new"}`;

function showMessages() {
  const started = performance.now();
  const isBusy = Boolean(answerUnderWay(current));
  timer = clearTimeout(timer);
  showTranscript(current, progress);
  if (document.activeElement === byId(isBusy ? "send" : "stop") && hasKeyboard.matches) prompt.focus();
  // Stop lies beside Send and not in its place, where the second half of a double click would find it.
  byId("send").disabled = isBusy;
  byId("stop").hidden = !isBusy;
  drawMs = performance.now() - started;
}

function show() {
  if (current.messages.length && !conversations.has(current.id) && !answerUnderWay(current)) return open(newConversation(), true); // deleted
  showMessages();
  showHistory(current);
  if (document.activeElement !== title || !current.messages.length) title.value = titleOf(current);
  title.disabled = byId("download").hidden = !current.messages.length;
  byId("storage").hidden = !store.problem;
  fill(byId("storage"), PROBLEMS[store.problem]);
}

/** `keepsPlace` leaves the focus, the list and what has been typed as they are. */
function open(conversation, keepsPlace = false) {
  current = conversation;
  forTab.set("conversation", current.id);
  if (!keepsPlace) prompt.value = forTab.get(draftName()) ?? "";
  const { model } = shownMessages(current).at(-1) ?? {};
  if (model) page.chooseModel(model);
  show();
  goToEnd();
  if (keepsPlace) return;
  showList(false);
  if (hasKeyboard.matches) prompt.focus({ preventScroll: true });
}

function showList(isShown) {
  chat.classList.toggle("is-listing", isShown);
  byId("list").ariaExpanded = String(isShown);
}

function setDraft(text) {
  prompt.value = text;
  forTab.set(draftName(), text);
}

function answer(question) {
  const conversation = current;
  progress = undefined;
  answerTo(conversation, question, page.chosenModel(), () => {
    if (answerUnderWay(conversation)) timer ??= setTimeout(showMessages, Math.max(DRAW_MS, 10 * drawMs));
    else show();
  });
  show();
  goToEnd();
  if (hasKeyboard.matches) prompt.focus();
  page.onSend();
}

const maySend = (text, hasImages) => (hasImages || Boolean(text.trim())) && !answerUnderWay(current);

function send(parent, text, images = []) {
  if (!maySend(text, images.length > 0)) return false;
  answer(addMessage(current, parent, { role: "user", content: text, images }));
  return true;
}

function showVersion(message, step, action) {
  const versions = versionsOf(current, message);
  const other = versions[versions.indexOf(message) + step];
  current.leaf = other.id;
  save(current);
  show();
  viewOf(other).node.querySelector(`[data-action="${action}"]`).focus();
}

function goOn(message) {
  const [question, next] = [pathTo(current, message.parent).at(-1), continuationOf(current)];
  if (next.messages.length) save(next);
  open(next);
  if (!message.content) send(next.leaf, question.content, question.images);
}

const ACTIONS = {
  copy: ({ message }, button) => copy(message.content, button),
  "copy-code": (_, button) => copy(button.closest(".code").querySelector("code").textContent, button),
  raw({ view }) {
    view.isRaw = !view.isRaw;
    showMessages();
  },
  retry: ({ message }) => answer(pathTo(current, message.parent).at(-1)),
  edit: ({ message, view }) => view.edit(message.content, (text) => send(message.parent, text, message.images)),
  previous: ({ message }) => showVersion(message, -1, "previous"),
  next: ({ message }) => showVersion(message, 1, "next"),
  "go-on": ({ message }) => goOn(message),
};

byId("transcript").onclick = ({ target }) => {
  if (target.dataset.action && target.ariaDisabled !== "true") ACTIONS[target.dataset.action](messageAt(target), target);
};
byId("composer").onsubmit = (event) => {
  event.preventDefault();
  const text = prompt.value;
  if (!maySend(text, hasAttachments())) return;
  setDraft("");
  send(shownMessages(current).at(-1)?.id ?? null, text, takeAttachments());
};
chat.onkeydown = (event) => {
  const isEnter = event.key === "Enter" && !event.shiftKey && !event.isComposing;
  if (event.key === "Escape" && event.target === title) title.value = titleOf(current);
  else if (isEnter && event.target === title) prompt.focus();
  else if (isEnter && event.target.matches("textarea") && hasKeyboard.matches) event.target.form.requestSubmit();
  else return;
  event.preventDefault();
};
document.addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || event.isComposing || event.defaultPrevented || event.target.matches("input, canvas")) return;
  if (!chat.matches(".is-listing")) return stop(current);
  showList(false);
  byId("list").focus();
});
prompt.oninput = () => forTab.set(draftName(), prompt.value);
title.onblur = () => {
  if (title.value === titleOf(current)) return;
  rename(current, title.value);
  save(current);
};
byId("stop").onclick = () => stop(current);
byId("new").onclick = () => open(newConversation());
byId("list").onclick = () => showList(!chat.matches(".is-listing"));
byId("download").onclick = () => download(asMarkdown(current), `${titleOf(current)}.md`);

/** What the model is doing before its first token. */
export function showProgress(latest) {
  progress = latest;
  if (answerUnderWay(current)) showMessages();
}

/** `given` has `chosenModel`, `chooseModel` and `onSend`. */
export async function startChat(given) {
  page = given;
  const [blank, last] = [current, forTab.get("conversation")];
  startHistory(open);
  store.onChange = show;
  await load();
  if (current !== blank || current.messages.length) return; // the reader was quicker than the database
  open(conversations.get(last) ?? blank, true);
  setDraft(prompt.value || (forTab.get(draftName()) ?? ""));
}
