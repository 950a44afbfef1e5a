// The answers that this tab is receiving: one at most for each conversation. They go on while another one is shown.

import { addMessage, exchangesIn, pathTo } from "./conversation.js";
import { Refusal, complete, get } from "./server.js";
import { save } from "./store.js";

const SAVE_MS = 1000;
const underWay = new Map(); // by the conversation's id

let isLeaving = false;

export const isAnswering = () => underWay.size > 0;
export const answerUnderWay = ({ id }) => underWay.get(id)?.answer;

/** Resolves once what has come of the answer is stored. */
export function stop({ id }) {
  underWay.get(id)?.controller.abort();
  return underWay.get(id)?.ended;
}

function contentOf({ content, images = [] }) {
  if (!images.length) return content;
  return [...images.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text: content }];
}

function requestFor(conversation, question) {
  const earlier = exchangesIn(pathTo(conversation, question.id)).flat();
  return [...earlier, question].map((message) => ({ role: message.role, content: contentOf(message), reasoning_content: message.reasoning || undefined }));
}

/** Fills the answer in, and returns the fields that say how it ended. */
async function receive(answer, messages, signal, onText) {
  let [ending, tokens] = ["stop", 0];
  try {
    for await (const { choices, usage } of complete(answer.model, messages, signal)) {
      for (const { delta, finish_reason } of choices) {
        answer.content += delta.content ?? "";
        answer.reasoning += delta.reasoning_content ?? "";
        ending = finish_reason ?? ending;
      }
      tokens = usage?.total_tokens ?? tokens;
      onText();
    }
    // The API has one word for a full context and for the server's `--max-tokens`.
    const state = ending === "length" && (await get("state", { model: answer.model }).catch(() => null));
    return { ending, isFull: tokens >= (state?.context_tokens ?? Infinity) };
  } catch (error) {
    if (signal.aborted) return { ending: "stopped" };
    if (isLeaving && !(error instanceof Refusal)) return {}; // Firefox breaks requests off before the page has gone
    const cause = error instanceof Refusal ? error.message : "the server is not answering";
    return { ending: "failed", cause, isFull: error.code === "context_length_exceeded" };
  }
}

export function answerTo(conversation, question, model, onChange) {
  const answer = addMessage(conversation, question.id, { role: "assistant", model, content: "", reasoning: "", ending: null });
  const controller = new AbortController();
  let timer;
  isLeaving = false;

  function saveNow() {
    timer = clearTimeout(timer);
    return save(conversation);
  }

  function onText() {
    answer.revision++;
    timer ??= setTimeout(saveNow, SAVE_MS);
    onChange();
  }

  async function run() {
    saveNow();
    Object.assign(answer, await receive(answer, requestFor(conversation, question), controller.signal, onText));
    answer.revision++;
    await saveNow();
    underWay.delete(conversation.id);
    onChange();
  }

  underWay.set(conversation.id, { answer, controller, saveNow, ended: run() });
}

function saveAll() {
  for (const { saveNow } of underWay.values()) saveNow();
}

addEventListener("beforeunload", () => {
  isLeaving = true;
  saveAll();
});
document.addEventListener("visibilitychange", saveAll); // a phone may end a hidden page with no other event
