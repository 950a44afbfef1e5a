// The galaxy of experts, to turn, pan and zoom.

import { Camera } from "./camera.js";
import { animated, byId, count, el, swatch } from "./dom.js";
import { affinitiesOf, experts, onCardClosed, showExpert } from "./experts.js";
import { layOut } from "./galaxy.js";
import { onGestures, onKeys } from "./gestures.js";

const [LABEL_REACH, LABEL_LETTERS, PICK_PIXELS, STEP_PIXELS, MANY_STARS] = [1.08, 18, 14, 24, 3000];
const canvas = byId("galaxy");
const camera = new Camera(canvas, () => redraw());

let [shown, anchors, stars] = [null, [], []];
let [chosenTopic, pointed] = [undefined, undefined];

const isLit = (topic) => chosenTopic === undefined || chosenTopic === topic;

function drawNebulae(context, project, size) {
  for (const [number, anchor] of anchors.entries()) {
    const { x, y, nearness } = project(anchor.map((value) => 0.6 * value));
    const radius = 0.16 * size * camera.zoom * nearness;
    context.fillStyle = context.createRadialGradient(x, y, 0, x, y, radius);
    context.fillStyle.addColorStop(0, shown.topics[number].colour);
    context.fillStyle.addColorStop(1, shown.topics[number].colour.replace(")", " / 0)"));
    context.globalAlpha = isLit(number) ? 0.1 : 0.02;
    context.fillRect(x - radius, y - radius, 2 * radius, 2 * radius);
  }
}

function drawStars(context, project) {
  const isCrowded = stars.length > MANY_STARS;
  const unit = (isCrowded ? 0.55 : 1.35) * Math.sqrt(camera.zoom);
  let topic;
  context.globalCompositeOperation = "lighter";
  for (const star of stars) {
    const { x, y, nearness } = project(star.place, star);
    const radius = unit * (1 + 2 * star.devotion) * nearness * nearness;
    if (star.topic !== topic) {
      topic = star.topic;
      context.fillStyle = shown.topics[topic].colour;
      context.globalAlpha = isLit(topic) ? (isCrowded ? 0.55 : 0.8) : 0.08;
    }
    if (isCrowded) {
      context.fillRect(x - radius, y - radius, 2 * radius, 2 * radius);
    } else {
      context.beginPath();
      context.arc(x, y, radius, 0, 2 * Math.PI);
      context.fill();
    }
  }
  context.globalCompositeOperation = "source-over";
}

function drawTopics(context, project, width, height) {
  Object.assign(context, { textAlign: "center", textBaseline: "middle" });
  for (const [number, anchor] of anchors.entries()) {
    const { x, y, nearness } = project(anchor.map((value) => value * LABEL_REACH));
    const { name: whole, colour } = shown.topics[number];
    const name = [...whole].length > LABEL_LETTERS ? `${[...whole].slice(0, LABEL_LETTERS - 1).join("")}…` : whole;
    Object.assign(context, { strokeStyle: colour, lineWidth: 1, fillStyle: colour, font: `600 ${Math.round(13 * nearness)}px Inter, system-ui` });
    context.globalAlpha = isLit(number) ? 0.14 : 0.04;
    context.stroke(new Path2D(`M${width / 2 + camera.x} ${height / 2 + camera.y}L${x} ${y}`));
    context.globalAlpha = isLit(number) ? Math.min(1, nearness ** 2) : 0.2;
    Object.assign(context, { strokeStyle: "#080c16", lineWidth: 3, lineJoin: "round" }).strokeText(name, x, y);
    context.fillText(name, x, y);
  }
}

const redraw = animated(canvas, (context, width, height) => {
  if (!shown) return;
  const project = camera.projector(width, height);
  drawNebulae(context, project, Math.min(width, height));
  drawStars(context, project);
  drawTopics(context, project, width, height);
  if (pointed) {
    Object.assign(context, { strokeStyle: "#fff", globalAlpha: 1, lineWidth: 1.5 });
    context.beginPath();
    context.arc(pointed.x, pointed.y, 8, 0, 2 * Math.PI);
    context.stroke();
  }
  showExpert(pointed?.expert, canvas, pointed?.x, pointed?.y);
});

function point(star) {
  if (star !== pointed) redraw();
  pointed = star;
}

function nearestTo({ x, y }) {
  let [nearest, least] = [undefined, PICK_PIXELS ** 2];
  for (const star of stars) {
    const distance = (star.x - x) ** 2 + (star.y - y) ** 2;
    if (distance < least && isLit(star.topic)) [nearest, least] = [star, distance];
  }
  return nearest;
}

function nextSpecialist() {
  if (!experts.atlas) return;
  const lit = stars.filter((star) => isLit(star.topic));
  const strength = (star) => affinitiesOf(star.expert)[chosenTopic ?? star.topic];
  const ranked = (lit.length ? lit : stars).toSorted((a, b) => strength(b) - strength(a)); // a topic may be nobody's favourite
  point(ranked[(ranked.indexOf(pointed) + 1) % ranked.length]);
}

const drag = (dx, dy, { shiftKey }) => (shiftKey ? camera.pan(dx, dy) : camera.turn(dx / 150, dy / 150));
const [closer, farther, reset, unpoint] = [() => camera.zoomBy(1.25), () => camera.zoomBy(0.8), () => camera.reset(), () => point(undefined)];

onGestures(canvas, {
  point(spot, isTap) {
    const star = spot && nearestTo(spot);
    point(isTap && star === pointed ? undefined : star);
  },
  drag,
  view: camera,
});
onKeys(byId("atlas"), {
  ArrowLeft: (event) => drag(-STEP_PIXELS, 0, event),
  ArrowRight: (event) => drag(STEP_PIXELS, 0, event),
  ArrowUp: (event) => drag(0, -STEP_PIXELS, event),
  ArrowDown: (event) => drag(0, STEP_PIXELS, event),
  "+": closer,
  "=": closer,
  "-": farther,
  0: reset,
  n: nextSpecialist,
  N: nextSpecialist,
  Escape: unpoint,
});
onCardClosed(unpoint);
byId("atlas").addEventListener("focusout", ({ relatedTarget }) => byId("atlas").contains(relatedTarget) || unpoint());
byId("zoom-in").onclick = closer;
byId("zoom-out").onclick = farther;
byId("zoom-home").onclick = reset;

function topicButton({ name, colour, tokens }, number) {
  const onclick = () => {
    chosenTopic = chosenTopic === number ? undefined : number;
    for (const [other, button] of [...byId("topics").children].entries()) button.ariaPressed = String(other === chosenTopic);
    pointed = undefined;
    byId("topics").children[number].focus(); // for N. Safari gives a clicked button no focus
    redraw();
  };
  return el("button", { onclick, ariaPressed: "false", title: `Measured on ${count(tokens)} tokens` }, swatch(colour), name);
}

export function showAtlas() {
  const { atlas, model, width } = experts;
  byId("unmeasured").hidden = Boolean(atlas) || !width;
  byId("galaxy-frame").hidden = byId("atlas-help").hidden = !atlas;
  byId("atlas-command").textContent = `colibri-client atlas ${model}`;
  if (!atlas) byId("atlas-title").textContent = experts.isDense ? "This model has no experts" : "Atlas";
  if (atlas !== shown) {
    [shown, chosenTopic, pointed] = [atlas, undefined, undefined];
    ({ anchors, stars } = atlas ? layOut() : { anchors: [], stars: [] });
    byId("topics").replaceChildren(...(atlas?.topics.map(topicButton) ?? []));
    if (atlas) byId("atlas-title").textContent = `${count(stars.length)} experts, from the most even in the core to the most devoted outside`;
    showExpert();
    redraw();
  } else if (pointed) {
    redraw();
  }
}
