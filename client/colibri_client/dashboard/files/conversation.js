// A conversation is a tree of messages, as plain data. Retry and Edit add a branch, and so does another tab, so no message
// is ever replaced. `leaf` names a message on the branch that is shown. A message is changed only by the tab that made it.

import { randomId } from "./settings.js";

const TITLE_LETTERS = 80;
const CARRIED_SHARE = 1 / 3; // of a conversation that has filled the context

export const newConversation = () => ({ id: randomId(), name: "", namedAt: 0, updatedAt: 0, leaf: null, messages: [] });

export function addMessage(conversation, parent, fields) {
  const message = { ...fields, id: randomId(), parent, madeAt: Date.now(), revision: 0 };
  conversation.messages.push(message);
  conversation.leaf = message.id;
  conversation.updatedAt = message.madeAt;
  return message;
}

export const versionsOf = (conversation, message) => conversation.messages.filter(({ parent }) => parent === message.parent);

/** From the first message to this one. */
export function pathTo(conversation, id) {
  const byId = new Map(conversation.messages.map((message) => [message.id, message]));
  const path = [];
  for (let message = byId.get(id); message; message = byId.get(message.parent)) path.push(message);
  return path.reverse();
}

/** The branch through `leaf`, which goes on with the latest version of each later message. */
export function shownMessages(conversation) {
  const latestChild = new Map(conversation.messages.map((message) => [message.parent, message.id]));
  let id = conversation.leaf;
  while (latestChild.has(id)) id = latestChild.get(id);
  return pathTo(conversation, id);
}

/** The pairs of a question and its answer. One that has no answer is left out: templates want the roles to alternate. */
export const exchangesIn = (path) => path.flatMap((message, index) => (message.role === "assistant" && message.content ? [[path[index - 1], message]] : []));

/** Takes in what another tab has stored of the same conversation. */
export function merge(conversation, stored) {
  const known = new Map(conversation.messages.map((message) => [message.id, message]));
  for (const message of stored.messages) {
    const ours = known.get(message.id);
    if (!ours) conversation.messages.push(message);
    else if (message.revision > ours.revision) Object.assign(ours, message);
  }
  conversation.messages.sort((a, b) => a.madeAt - b.madeAt); // so that all tabs number the versions alike
  if (stored.namedAt > conversation.namedAt) Object.assign(conversation, { name: stored.name, namedAt: stored.namedAt });
  conversation.updatedAt = Math.max(conversation.updatedAt, stored.updatedAt);
}

export function titleOf({ name, messages }) {
  const first = messages.find(({ parent }) => !parent);
  const opening = first ? first.content.trim().slice(0, 4 * TITLE_LETTERS).replace(/\s+/g, " ") || "An image" : "";
  const letters = [...opening];
  return name || (letters.length > TITLE_LETTERS ? `${letters.slice(0, TITLE_LETTERS - 1).join("")}…` : opening);
}

export function rename(conversation, name) {
  Object.assign(conversation, { name: name.trim(), namedAt: Date.now() });
}

/** A new conversation that begins with the latest exchanges of a full one. */
export function continuationOf(conversation) {
  const lengthOf = (messages) => messages.reduce((sum, { content, reasoning = "" }) => sum + content.length + reasoning.length, 0);
  const exchanges = exchangesIn(shownMessages(conversation));
  const room = CARRIED_SHARE * lengthOf(exchanges.flat());
  while (lengthOf(exchanges.flat()) > room) exchanges.shift();
  const next = newConversation();
  for (const message of exchanges.flat()) addMessage(next, next.leaf, { ...message, isFull: false });
  rename(next, `${titleOf(conversation).replace(/ \(continued\)$/, "")} (continued)`);
  return next;
}

export function asMarkdown(conversation) {
  const section = ({ role, model, content, reasoning, images = [] }) => {
    const quoted = reasoning ? `${reasoning.trim().replace(/^/gm, "> ")}\n\n` : "";
    const shown = images.map((url) => `![An image](${url})\n\n`).join("");
    return `## ${role === "user" ? "You" : model}\n\n${quoted}${shown}${content}\n`;
  };
  return [`# ${titleOf(conversation)}\n`, ...shownMessages(conversation).map(section)].join("\n");
}
