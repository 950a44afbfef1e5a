// The messages of the conversation that is shown. Only what has changed is touched, so a selection outlives new text.

import { answerUnderWay } from "./answering.js";
import { exchangesIn, shownMessages } from "./conversation.js";
import { byId } from "./dom.js";
import { follow } from "./follow.js";
import { Answer, Question } from "./message.js";

const transcript = byId("transcript");

let shown = []; // a message and its view, for each child of the transcript

export const goToEnd = follow(byId("messages"), transcript, byId("to-end"));

/** The message that holds this node, and its view. */
export const messageAt = (node) => shown.find(({ view }) => view.node.contains(node));
export const viewOf = (wanted) => shown.find(({ message }) => message === wanted)?.view;

export function showTranscript(conversation, progress) {
  const [messages, underWay] = [shownMessages(conversation), answerUnderWay(conversation)];
  const siblings = Map.groupBy(conversation.messages, ({ parent }) => parent);
  const changed = shown.findIndex(({ message }, index) => message !== messages[index]);
  for (const { view } of changed < 0 ? [] : shown.splice(changed)) view.node.remove();
  for (const message of messages.slice(shown.length)) {
    shown.push({ message, view: message.role === "user" ? new Question() : new Answer() });
    transcript.append(shown.at(-1).view.node);
  }
  for (const [index, entry] of shown.entries()) {
    const { message, view } = entry;
    const [versions, next, isStreaming] = [siblings.get(message.parent), messages[index + 1], message === underWay];
    const place = {
      version: versions.indexOf(message) + 1,
      versions: versions.length,
      isLocked: Boolean(underWay),
      isStreaming,
      progress: isStreaming && progress,
      isUnanswered: Boolean(next?.ending) && !next.content,
      // A first message that is too long would be no shorter in a new conversation.
      mayGoOn: !next && exchangesIn(messages).length > 0,
    };
    const state = JSON.stringify([message.revision, view.isRaw, place]);
    if (state !== entry.state) view.show(message, place);
    entry.state = state;
  }
}
