import { byId, el, fill } from "./dom.js";
import { markdown } from "./markdown.js";
import { Refusal, complete } from "./server.js";

const DRAW_MS = 50; // the browser shares its cores with the model
const [log, prompt] = [byId("messages"), byId("prompt")];

let history = [];
let lastModel;
let answering; // the controller that stops the answer under way

/** Follows new text, unless the reader has scrolled back. */
function changeLog(change) {
  const wasAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (wasAtEnd) log.scrollTop = log.scrollHeight;
}

class Reply {
  message = { role: "assistant", content: "", reasoning_content: "" };
  #thoughts = el("div", { dir: "auto" });
  #fold = el("details", { hidden: true }, el("summary", {}, "Reasoning"), this.#thoughts);
  #answer = el("div", { className: "answer" });
  #timer;
  node = el("div", { className: "message assistant", ariaBusy: "true" }, this.#fold, this.#answer);

  add({ content, reasoning_content }) {
    this.message.content += content ?? "";
    this.message.reasoning_content += reasoning_content ?? "";
    this.#timer ??= setTimeout(() => this.#draw(), DRAW_MS);
  }

  #draw() {
    this.#timer = clearTimeout(this.#timer);
    changeLog(() => {
      this.#fold.hidden = !this.message.reasoning_content;
      fill(this.#thoughts, this.message.reasoning_content);
      fill(this.#answer, markdown(this.message.content));
    });
  }

  end(note) {
    this.#draw();
    this.node.ariaBusy = "false";
    if (note) changeLog(() => this.node.append(note));
  }
}

function setAnswering(controller) {
  const hadFocus = [byId("send"), byId("stop")].includes(document.activeElement);
  answering = controller;
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
  if (hadFocus) prompt.focus();
}

async function send(model, text) {
  const [turns, question, reply, controller] = [history, { role: "user", content: text }, new Reply(), new AbortController()];
  const asked = el("div", { className: "message user", dir: "auto" }, text);
  let note;
  log.append(asked, reply.node);
  if (turns.length && model !== lastModel) reply.node.before(el("small", {}, `Now with ${model}`));
  lastModel = model;
  log.scrollTop = log.scrollHeight;
  setAnswering(controller);
  try {
    for await (const { delta, finish_reason } of complete(model, [...turns, question], controller.signal)) {
      reply.add(delta);
      if (finish_reason === "length") note = el("small", {}, "It reached the limit of tokens.");
    }
  } catch (error) {
    const cause = error instanceof Refusal ? error.message : "the server is not answering";
    note = controller.signal.aborted ? el("small", {}, "Stopped.") : el("p", { className: "error" }, `Failed: ${cause}`);
  }
  reply.end(note ?? (reply.message.content ? undefined : el("small", {}, "The answer is empty.")));
  if (reply.message.content || !note) {
    turns.push(question, reply.message);
  } else if (turns === history) {
    asked.classList.add("failed"); // the model won't see it, so it is offered again
    changeLog(() => (prompt.value ||= text));
  }
  setAnswering(undefined);
}

export function startChat(chosenModel, onSend) {
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    const text = prompt.value;
    if (answering || !text.trim()) return;
    prompt.value = "";
    send(chosenModel(), text);
    onSend();
  };
  prompt.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    byId("composer").requestSubmit();
  };
  byId("stop").onclick = () => answering?.abort();
  document.onkeydown = (event) => {
    if (event.key === "Escape" && !event.isComposing && !(event.target instanceof HTMLCanvasElement)) answering?.abort();
  };
  byId("clear").onclick = () => {
    history = [];
    answering?.abort();
    log.replaceChildren();
    prompt.focus();
  };
}

export const isAnswering = () => Boolean(answering);
