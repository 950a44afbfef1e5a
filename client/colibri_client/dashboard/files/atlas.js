// The galaxy of experts, to turn and zoom.

import { animated, byId, count, el, swatch } from "./dom.js";
import { experts, showExpert } from "./experts.js";
import { layOut } from "./galaxy.js";

const [EYE_DISTANCE, LABEL_REACH, LABEL_LETTERS, PICK_PIXELS, MANY_STARS] = [5, 1.08, 18, 14, 3000];
const canvas = byId("galaxy");
const camera = { yaw: 1.15, pitch: 0.35, zoom: 1 };

let [shown, anchors, stars] = [null, [], []];
let [chosenTopic, pointed] = [undefined, undefined];

const isLit = (topic) => chosenTopic === undefined || chosenTopic === topic;

function projector(width, height) {
  const [cosYaw, sinYaw, cosPitch, sinPitch] = [camera.yaw, camera.pitch].flatMap((angle) => [Math.cos(angle), Math.sin(angle)]);
  const scale = 0.44 * Math.min(width, height) * camera.zoom;
  return (place, spot = {}) => {
    const depth = place[2] * cosYaw - place[0] * sinYaw;
    spot.nearness = EYE_DISTANCE / (EYE_DISTANCE - place[1] * sinPitch - depth * cosPitch);
    spot.x = width / 2 + (place[0] * cosYaw + place[2] * sinYaw) * scale * spot.nearness;
    spot.y = height / 2 - (place[1] * cosPitch - depth * sinPitch) * scale * spot.nearness;
    return spot;
  };
}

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
    context.stroke(new Path2D(`M${width / 2} ${height / 2}L${x} ${y}`));
    context.globalAlpha = isLit(number) ? Math.min(1, nearness ** 2) : 0.2;
    Object.assign(context, { strokeStyle: "#080c16", lineWidth: 3, lineJoin: "round" }).strokeText(name, x, y);
    context.fillText(name, x, y);
  }
}

const redraw = animated(canvas, (context, width, height) => {
  if (!shown) return;
  const project = projector(width, height);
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

function turn(yaw, pitch) {
  camera.yaw += yaw;
  camera.pitch = Math.max(-1.5, Math.min(1.5, camera.pitch + pitch));
  redraw();
}

function zoom(factor) {
  camera.zoom = Math.max(0.5, Math.min(12, camera.zoom * factor));
  redraw();
}

function nearestTo({ offsetX, offsetY }) {
  let [nearest, least] = [undefined, PICK_PIXELS ** 2];
  for (const star of stars) {
    const distance = (star.x - offsetX) ** 2 + (star.y - offsetY) ** 2;
    if (distance < least && isLit(star.topic)) [nearest, least] = [star, distance];
  }
  return nearest;
}

function nextSpecialist() {
  const ranked = stars.filter((star) => isLit(star.topic)).sort((a, b) => b.devotion - a.devotion);
  point(ranked[(ranked.indexOf(pointed) + 1) % ranked.length]);
}

let grip;
canvas.onpointerdown = (event) => {
  canvas.setPointerCapture(event.pointerId);
  grip = event;
  point(nearestTo(event));
};
canvas.onpointermove = (event) => {
  if (!canvas.hasPointerCapture(event.pointerId)) return point(nearestTo(event));
  if (event.pointerId !== grip.pointerId) return;
  turn((event.clientX - grip.clientX) / 150, (event.clientY - grip.clientY) / 150);
  [grip, pointed] = [event, undefined];
};
canvas.onpointerleave = ({ pointerType }) => pointerType === "touch" || point(undefined);
canvas.onblur = () => point(undefined);
canvas.onwheel = (event) => {
  event.preventDefault();
  zoom(Math.exp(-event.deltaY / 600));
};
canvas.onkeydown = (event) => {
  const [closer, farther] = [() => zoom(1.25), () => zoom(0.8)];
  const turns = { ArrowLeft: () => turn(-0.15, 0), ArrowRight: () => turn(0.15, 0), ArrowUp: () => turn(0, -0.15), ArrowDown: () => turn(0, 0.15) };
  const action = { ...turns, "+": closer, "=": closer, "-": farther, n: nextSpecialist, N: nextSpecialist, Escape: () => point(undefined) }[event.key];
  if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  action();
};
byId("zoom-in").onclick = () => zoom(1.25);
byId("zoom-out").onclick = () => zoom(0.8);

function topicButton({ name, colour, tokens }, number) {
  const onclick = () => {
    chosenTopic = chosenTopic === number ? undefined : number;
    for (const [other, button] of [...byId("topics").children].entries()) button.ariaPressed = String(other === chosenTopic);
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
