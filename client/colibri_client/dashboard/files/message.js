// One message on the page. Its buttons only name an action, which the chat carries out.

import { thumbnail } from "./attachments.js";
import { el, fill, meter } from "./dom.js";
import { markdown } from "./markdown.js";

const ENDINGS = { length: "It reached the limit of tokens.", stopped: "Stopped." };

function button(action, text, properties = {}) {
  const node = el("button", { className: "quiet", type: "button", ...properties }, text);
  node.dataset.action = action;
  return node;
}

function versionButtons({ version, versions, isLocked }) {
  if (versions < 2) return [];
  // Not `disabled`, which would take the keyboard's focus away at the first and the last.
  return [
    button("previous", "‹", { ariaLabel: "Previous version", ariaDisabled: String(isLocked || version === 1) }),
    el("small", { className: "version" }, `${version}/${versions}`),
    button("next", "›", { ariaLabel: "Next version", ariaDisabled: String(isLocked || version === versions) }),
  ];
}

export class Question {
  #images = el("div", { className: "images" });
  #text = el("div", { className: "text", dir: "auto" });
  #actions = el("div", { className: "actions" });
  #editor;
  node = el("article", { className: "message user", ariaLabel: "You" }, this.#images, this.#text, this.#actions);

  show(message, place) {
    fill(this.#images, message.images?.map(thumbnail));
    fill(this.#text, message.content);
    this.node.classList.toggle("unanswered", place.isUnanswered);
    fill(this.#actions, button("copy", "Copy"), button("edit", "Edit", { disabled: place.isLocked }), versionButtons(place));
  }

  /** `send` returns whether it took the text. */
  edit(content, send) {
    const field = el("textarea", { value: content, ariaLabel: "Edited message", dir: "auto" });
    const cancel = el("button", { className: "quiet", type: "button", onclick: () => this.#endEditing() }, "Cancel");
    const buttons = el("div", { className: "row" }, el("button", { className: "primary" }, "Send"), cancel);
    this.#editor = el("form", { className: "composer" }, field, buttons);
    this.#editor.onsubmit = (event) => {
      event.preventDefault();
      if (send(field.value)) this.#endEditing();
    };
    this.#editor.onkeydown = (event) => {
      if (event.key !== "Escape" || event.isComposing) return;
      event.stopPropagation();
      this.#endEditing();
    };
    this.node.append(this.#editor);
    field.focus();
    field.setSelectionRange(content.length, content.length);
  }

  #endEditing() {
    this.#editor.remove();
    this.#actions.querySelector('[data-action="edit"]').focus();
  }
}

function noteOn({ content, ending, cause, isFull }, { isStreaming, progress, mayGoOn }) {
  if (isStreaming) return progress ? [el("small", {}, progress.text), progress.share !== undefined && meter(progress.share, 1, "var(--accent)")] : [];
  const offer = isFull && mayGoOn && button("go-on", "Go on in a new conversation", { className: "" });
  if (ending === "failed") return [el("p", { className: "error" }, `Failed: ${cause}`), offer];
  const usual = content ? "" : "The answer is empty.";
  const text = isFull ? "The context is full." : ending ? (ENDINGS[ending] ?? usual) : "Unfinished.";
  return [text && el("small", {}, text), offer];
}

export class Answer {
  isRaw = false;
  #drawn;
  #summary = el("summary");
  #reasoning = el("div", { dir: "auto" });
  #fold = el("details", {}, this.#summary, this.#reasoning);
  #text = el("div", { className: "answer" });
  #note = el("div", { className: "note" });
  #actions = el("div", { className: "actions" });
  node = el("article", { className: "message assistant" }, this.#fold, this.#text, this.#note, this.#actions);

  #showText({ content, reasoning, revision }) {
    const wanted = `${revision} ${this.isRaw}`;
    if (this.#drawn === wanted) return;
    this.#drawn = wanted;
    fill(this.#reasoning, reasoning.trim());
    fill(this.#text, this.isRaw ? el("pre", { className: "raw", dir: "auto" }, content) : markdown(content));
  }

  show(message, place) {
    const { content, reasoning, model } = message;
    Object.assign(this.node, { ariaLabel: model, ariaBusy: String(place.isStreaming) });
    this.#fold.hidden = !reasoning.trim();
    fill(this.#summary, place.isStreaming && !content ? "Reasoning…" : "Reasoning");
    this.#showText(message);
    fill(this.#note, noteOn(message, { ...place, progress: !content && !reasoning && place.progress }));
    fill(
      this.#actions,
      button("copy", "Copy", { hidden: !content }),
      button("raw", "Raw", { hidden: !content, ariaPressed: String(this.isRaw), title: "Show the text as the model wrote it" }),
      button("retry", "Retry", { hidden: place.isStreaming, disabled: place.isLocked }),
      versionButtons(place),
      el("small", { className: "model" }, model),
    );
  }
}
