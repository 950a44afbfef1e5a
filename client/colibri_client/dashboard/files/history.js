// The list of conversations, the latest first, with a search of their text.

import { answerUnderWay, stop } from "./answering.js";
import { titleOf } from "./conversation.js";
import { byId, el, fill } from "./dom.js";
import { conversations, isUnsaved, remove, save } from "./store.js";

const DAY_MS = 24 * 60 * 60 * 1000;
const [list, search] = [byId("conversations"), byId("search")];
const deleted = new Map(); // each keeps its row for as long as the page lasts, so that it can be brought back

let current;

function periodOf({ updatedAt }) {
  const days = Math.round((new Date().setHours(0, 0, 0, 0) - new Date(updatedAt).setHours(0, 0, 0, 0)) / DAY_MS);
  if (days < 7) return ["Today", "Yesterday"][Math.max(0, days)] ?? "The last week";
  return new Date(updatedAt).toLocaleDateString("en", { month: "long", year: "numeric" });
}

function matches({ name, messages }) {
  const wanted = search.value.trim().toLowerCase();
  return !wanted || [name, ...messages.map(({ content }) => content)].some((text) => text.toLowerCase().includes(wanted));
}

function row(conversation) {
  const [title, isGone] = [titleOf(conversation), !conversations.has(conversation.id)];
  const mark = answerUnderWay(conversation) ? "answering" : isUnsaved(conversation) && "not saved";
  const opener = el("button", { className: "quiet open", title, disabled: isGone, ariaCurrent: String(conversation === current) });
  opener.append(el("span", { dir: "auto" }, title), ...(mark ? [el("small", {}, mark)] : []));
  const other = isGone ? el("button", { className: "quiet undo" }, "Undo") : el("button", { className: "quiet delete", title: "Delete", ariaLabel: `Delete ${title}` }, "×");
  const node = el("div", { className: "conversation" }, opener, other);
  node.dataset.id = conversation.id;
  return node;
}

export function showHistory(shown = current) {
  current = shown;
  const all = [...new Map([...deleted, ...conversations]).values()].filter(matches).sort((a, b) => b.updatedAt - a.updatedAt);
  const periods = [...Map.groupBy(all, periodOf)].flatMap(([period, some]) => [el("h3", {}, period), ...some.map(row)]);
  fill(list, all.length ? periods : el("small", {}, search.value ? "No conversation has that text." : "Your conversations will appear here."));
}

export function startHistory(open) {
  search.oninput = () => showHistory();
  list.onclick = async ({ target, detail }) => {
    const pressed = target.closest("button");
    const id = pressed?.parentElement.dataset.id;
    if (!pressed || detail > 1) return;
    if (pressed.matches(".open")) return open(conversations.get(id));
    if (pressed.matches(".undo")) return save(deleted.get(id));
    const conversation = conversations.get(id);
    deleted.set(id, conversation);
    await stop(conversation); // or its next save would bring it back
    remove(conversation);
  };
}
