// The conversations, in memory and in the browser's IndexedDB. The server keeps none, so it can show none to another user.
// Tabs share the database. Each save merges with what is stored, in one transaction, and then tells the other tabs.

import { merge } from "./conversation.js";

const [DATABASE, VERSION, TABLE] = ["colibrid", 1, "conversations"];
const otherTabs = new BroadcastChannel(DATABASE);
const unsaved = new Set(); // the ids of conversations that the browser has refused to store

export const conversations = new Map();
export const store = { problem: null, onChange: () => {} };

let opening;

function open() {
  opening ??= new Promise((resolve, reject) => {
    const request = indexedDB.open(DATABASE, VERSION);
    request.onupgradeneeded = () => request.result.createObjectStore(TABLE, { keyPath: "id" });
    request.onerror = () => reject(request.error);
    request.onsuccess = ({ target: { result: database } }) => {
      database.onversionchange = database.onclose = () => {
        database.close();
        opening = undefined;
      };
      resolve(database);
    };
  });
  opening.catch(() => (opening = undefined));
  return opening;
}

/** Sends the request that `ask` makes, gives its result to `use`, and ends once all that they did is stored. */
async function transact(mode, ask, use = () => {}) {
  const transaction = (await open()).transaction(TABLE, mode);
  const table = transaction.objectStore(TABLE);
  return new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
    ask(table).onsuccess = ({ target }) => {
      try {
        use(target.result, table);
      } catch (error) {
        reject(error);
      }
    };
  });
}

function takeIn(stored) {
  if (conversations.has(stored.id)) merge(conversations.get(stored.id), stored);
  else conversations.set(stored.id, stored);
}

function noteProblem(error) {
  store.problem = error?.name === "QuotaExceededError" ? "full" : "unavailable";
}

export async function load() {
  await transact("readonly", (table) => table.getAll(), (all) => all.forEach(takeIn)).catch(noteProblem);
  store.onChange();
}

function write(conversation) {
  return transact("readwrite", (table) => table.get(conversation.id), (stored, table) => {
    if (stored) merge(conversation, stored);
    table.put(conversation);
  });
}

export async function save(conversation) {
  const { id } = conversation;
  conversations.set(id, conversation);
  try {
    // Once a write has found no room, Firefox lets the next transaction only delete.
    await write(conversation).catch((error) => (error?.name === "InvalidStateError" ? write(conversation) : Promise.reject(error)));
    unsaved.delete(id);
    if (!unsaved.size) store.problem = null;
    otherTabs.postMessage(id);
  } catch (error) {
    if (conversations.has(id)) unsaved.add(id);
    noteProblem(error);
  }
  store.onChange();
}

export async function remove({ id }) {
  conversations.delete(id);
  unsaved.delete(id);
  try {
    await transact("readwrite", (table) => table.delete(id));
    if (!unsaved.size) store.problem = null;
    otherTabs.postMessage(id);
    for (const other of unsaved) save(conversations.get(other)); // there may be room for them now
  } catch (error) {
    noteProblem(error);
  }
  store.onChange();
}

export const isUnsaved = ({ id }) => unsaved.has(id);

otherTabs.onmessage = async ({ data: id }) => {
  const use = (stored) => (stored ? takeIn(stored) : unsaved.has(id) || conversations.delete(id));
  await transact("readonly", (table) => table.get(id), use).catch(noteProblem);
  store.onChange();
};

addEventListener("beforeunload", (event) => {
  if (unsaved.size) event.preventDefault(); // the browser then asks whether to leave
});
