// What the Brain and the Atlas both know of the chosen model's experts, and the card that shows one of them.

import { byId, count, el, fact, fill, meter, percent } from "./dom.js";
import { decoded, get } from "./server.js";

const PLACES = ["disk only", "RAM", "RAM, pinned", "VRAM"];
const SHOWN_TOPICS = 3;

export const experts = { model: null, layers: [], width: 0, isDense: false, places: [], heat: [], routing_counts: [], atlas: null };

const card = byId("expert");
const cardClosers = [];

let isWatching = false; // whether the last update was of a moment ago

/** Call it after a time with no updates, or all that was routed meanwhile would flash. */
export function forgetRouting() {
  isWatching = false;
}

/** Returns how many tokens have chosen each expert since the last update, if that is known. */
export function updateExperts(model, snapshot) {
  const [before, isSame] = [experts.routing_counts, isWatching && experts.model === model];
  isWatching = true;
  const { layers = [], places = "", heat = "", routing_counts = "" } = snapshot ?? {};
  Object.assign(experts, { model, layers, places: decoded(places, Uint8Array), heat: decoded(heat, Uint16Array), routing_counts: decoded(routing_counts, Uint32Array) });
  experts.width = experts.places.length / layers.length || 0;
  experts.isDense = Boolean(snapshot) && !layers.length;
  if (experts.atlas?.model !== model || experts.atlas.saved_at !== snapshot?.atlas_saved_at) experts.atlas = null;
  return isSame && before.length === experts.routing_counts.length ? experts.routing_counts.map((now, x) => Math.max(0, now - before[x])) : null;
}

export async function loadAtlas() {
  const { model } = experts;
  const { topics, saved_at, affinities } = await get("atlas", { model });
  // The golden angle keeps neighbouring topics' hues apart.
  const coloured = topics.map((topic, number) => ({ ...topic, colour: `hsl(${(170 + number * 137.5) % 360} 90% ${number % 2 ? 74 : 62}%)` }));
  experts.atlas = { model, saved_at, topics: coloured, affinities: decoded(affinities, Uint8Array) };
}

/** Each topic's share of the expert's work, of 255. */
export function affinitiesOf(expert) {
  const { topics, affinities } = experts.atlas;
  return affinities.subarray(expert * topics.length, (expert + 1) * topics.length);
}

function topicsOf(expert) {
  if (!experts.atlas) return el("small", {}, "Its topics are not measured yet: see Atlas.");
  const ranked = [...affinitiesOf(expert).entries()].filter(([, part]) => part).sort((a, b) => b[1] - a[1]);
  const rows = ranked.slice(0, SHOWN_TOPICS).flatMap(([number, part]) => {
    const { name, colour } = experts.atlas.topics[number];
    return [fact(name, `${Math.round(part / 2.55)}%`), meter(part, 255, colour)];
  });
  return rows.length ? rows : el("small", {}, "No topic called on it.");
}

/** Beside a point of the canvas. */
export function showExpert(expert, canvas, x, y) {
  card.hidden = expert === undefined || expert >= experts.places.length;
  if (card.hidden) return;
  fill(
    card,
    el("button", { className: "quiet", ariaLabel: "Close", tabIndex: -1 }, "×"),
    el("h3", {}, `Layer ${experts.layers[Math.floor(expert / experts.width)]}, expert ${expert % experts.width}`),
    fact("Lies in", PLACES[experts.places[expert]]),
    fact("Heat", `${percent(experts.heat[expert] / 0xffff)} of tokens`),
    fact("Chosen", `${count(experts.routing_counts[expert])} times`),
    topicsOf(expert),
  );
  const { left, top } = canvas.getBoundingClientRect();
  const beside = (at, length, room) => Math.max(4, at + 18 + length < room ? at + 18 : at - 18 - length);
  card.style.left = `${beside(left + x, card.offsetWidth, innerWidth)}px`;
  card.style.top = `${beside(top + y, card.offsetHeight, innerHeight)}px`;
}

/** `close` makes a view stop pointing at its expert, or its next drawing would show the card again. */
export function onCardClosed(close) {
  cardClosers.push(close);
}

export function closeCard() {
  card.hidden = true;
  for (const close of cardClosers) close();
}

// A mouse passes through the card. A finger can't leave a cell, so it closes the card with a tap on it or anywhere else.
addEventListener("pointerdown", ({ target, pointerType }) => {
  card.classList.toggle("is-touched", pointerType === "touch");
  if (!target.closest("canvas, #expert")) closeCard();
});
addEventListener("pointermove", ({ pointerType }) => pointerType === "touch" || card.classList.remove("is-touched"));
card.onclick = closeCard;
