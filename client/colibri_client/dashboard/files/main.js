// The page asks the server how things stand, often while anything moves and seldom otherwise.

import { isAnswering } from "./answering.js";
import { showAtlas } from "./atlas.js";
import { showBrain } from "./brain.js";
import { showProgress, startChat } from "./chat.js";
import { byId, el, fill } from "./dom.js";
import { closeCard, experts, forgetRouting, loadAtlas, showExpert, updateExperts } from "./experts.js";
import { progressOf, showFigures } from "./figures.js";
import { Refusal, get } from "./server.js";
import { forBrowser, forTab } from "./settings.js";

const VIEWS = ["chat", "dashboard", "brain", "atlas"];
const [BUSY_MS, IDLE_MS, LINGER_MS] = [250, 1000, 3000];
const picker = byId("model");

let view;
let chosenModel = forTab.get("model") ?? ""; // the server chooses if it has none of that name
let wake = () => {};
let isWanted = false; // a look, without waiting
let [lastWork, busyUntil] = [undefined, 0];

function lookNow() {
  isWanted = true;
  wake();
}

function showView(name) {
  view = document.body.dataset.view = VIEWS.includes(name) ? name : "dashboard";
  for (const each of VIEWS) {
    byId(each).hidden = each !== view && each !== "chat"; // the chat stays beside the others
    Object.assign(byId(`${each}-tab`), { ariaSelected: String(each === view), tabIndex: each === view ? 0 : -1 });
  }
  forgetRouting();
  closeCard();
  lookNow();
}

function chooseModel(name) {
  forTab.set("model", (chosenModel = name));
  if ([...picker.options].some(({ value }) => value === name)) picker.value = name;
  lookNow();
}

function showNotice(text, isStale) {
  byId("notice").hidden = !text;
  fill(byId("notice"), text?.split("`").map((part, index) => (index % 2 ? el("code", {}, part) : part)));
  document.body.classList.toggle("is-stale", isStale);
}

function noticeOf({ status, model, problem }) {
  if (!status) return `The daemon is away: ${problem}. The page will carry on when it is back.`;
  return model ? problem : "No model that can chat is registered yet. `colibrid pull` gets one, and `colibrid add` serves files that you have.";
}

async function look() {
  const [wanted, hasExperts] = [chosenModel, view === "brain" || view === "atlas"];
  const state = await get("state", { model: wanted, ...(hasExperts && { experts: "" }) });
  const { status, model, snapshot } = state;
  if (wanted !== chosenModel) return;
  showNotice(noticeOf(state), !status);
  const progress = progressOf(state);
  const isLoading = status && !status.clients.some((client) => client.model === model);
  showFigures(state, progress);
  showProgress(progress?.isOurs ? progress : isLoading && { text: "Loading the model…" });
  if (!status) return;
  fill(picker, status.models.filter(({ task }) => task === "generation").map(({ name }) => el("option", { value: name }, name)));
  if (picker.value !== model) picker.value = model;
  const work = JSON.stringify([status.models, status.clients]);
  if (work !== lastWork || state.answers.some((answer) => answer.is_running)) busyUntil = performance.now() + LINGER_MS;
  lastWork = work;
  if (!hasExperts) return;
  const routed = updateExperts(model, snapshot);
  if (snapshot?.atlas_saved_at && !experts.atlas) await loadAtlas();
  if (view === "brain") showBrain(routed, status.vram.budget_bytes > 0, progress);
  if (view === "atlas") showAtlas();
}

async function keepLooking() {
  for (;;) {
    isWanted = false;
    try {
      if (!document.hidden) await look();
    } catch (error) {
      if (!(error instanceof Refusal)) reportError(error);
      showNotice(error.message, true);
    }
    const isBusy = isAnswering() || performance.now() < busyUntil;
    if (!isWanted) await new Promise((resolve) => setTimeout((wake = resolve), isBusy ? BUSY_MS : IDLE_MS));
  }
}

for (const [index, name] of VIEWS.entries()) {
  byId(`${name}-tab`).onclick = () => {
    history.replaceState(null, "", `#/${name}`);
    showView(name);
  };
  byId(`${name}-tab`).onkeydown = ({ key }) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
    const next = step && byId(`${VIEWS.at((index + step) % VIEWS.length)}-tab`);
    next?.click();
    next?.focus();
  };
}
byId("theme").onclick = () => {
  const theme = document.documentElement.dataset.theme || (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
  forBrowser.set("theme", (document.documentElement.dataset.theme = theme === "dark" ? "light" : "dark"));
};
document.documentElement.dataset.theme = forBrowser.get("theme") ?? "";
picker.onchange = () => chooseModel(picker.value);
document.onvisibilitychange = () => {
  forgetRouting();
  lookNow();
};
onscroll = () => (byId("expert").matches(".is-touched") ? closeCard() : showExpert());
onhashchange = () => showView(location.hash.slice(2));

showView(location.hash.slice(2));
startChat({ chosenModel: () => picker.value || chosenModel, chooseModel, onSend: lookNow });
keepLooking();
