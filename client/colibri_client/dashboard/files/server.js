// Requests to the server that sent this page, and its API key.

import { byId } from "./dom.js";
import { forBrowser, forTab, randomId } from "./settings.js";

export class Refusal extends Error {
  constructor(message, code) {
    super(message);
    this.code = code;
  }
}

let unlocking;

function askForKey(wasWrong) {
  unlocking ??= new Promise((resolve) => {
    byId("key-note").textContent = wasWrong ? "That key is wrong." : "It is kept until you close this tab.";
    byId("locked").onclose = () => unlocking && byId("locked").showModal();
    byId("locked").showModal();
    byId("unlock").onsubmit = (event) => {
      event.preventDefault();
      forTab.set("key", byId("key").value.trim());
      byId("key").value = "";
      unlocking = undefined;
      byId("locked").close();
      byId("prompt").focus();
      resolve();
    };
  });
  return unlocking;
}

async function request(path, options) {
  for (;;) {
    const key = forTab.get("key");
    const asBytes = String.fromCharCode(...new TextEncoder().encode(key ?? ""));
    const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${asBytes}` }) };
    const response = await fetch(path, { ...options(), headers });
    if (response.ok) return response;
    if (response.status !== 401) {
      const { error } = await response.json();
      throw new Refusal(error.message, error.code);
    }
    await askForKey(key !== null);
  }
}

const PATIENCE_MS = 10_000;

export async function get(path, query) {
  const options = () => ({ signal: AbortSignal.timeout(PATIENCE_MS) });
  try {
    return await (await request(`dashboard/${path}?${new URLSearchParams(query)}`, options)).json();
  } catch (error) {
    throw error instanceof Refusal ? error : new Refusal("The server is not answering. `colibri-client web` starts it again.");
  }
}

/** Without a salt of its own, another caller could test guesses at this browser's prompts by how much of them is cached. */
function cacheSalt() {
  if (!forBrowser.get("salt")) forBrowser.set("salt", randomId());
  return forBrowser.get("salt");
}

/** Yields each chunk of a streamed answer. */
export async function* complete(model, messages, signal) {
  const body = JSON.stringify({ model, messages, stream: true, stream_options: { include_usage: true }, cache_salt: cacheSalt() });
  const response = await request("v1/chat/completions", () => ({ method: "POST", body, signal }));
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = "", part; !(part = await reader.read()).done; ) {
    const events = (unread + part.value).split("\n\n");
    unread = events.pop();
    for (const event of events.filter((each) => each.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Refusal(chunk.error.message, chunk.error.code);
      yield chunk;
    }
  }
  throw new Refusal("the answer was cut off");
}

export function decoded(base64, Numbers) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return new Numbers(bytes.buffer);
}
