// Every expert as a cell, a row for each layer. The cells are one small image, scaled up, so 20,000 cost little.

import { animated, byId, count, fill, keyed } from "./dom.js";
import { experts, showExpert } from "./experts.js";

const [DISK, RAM, VRAM] = [[129, 140, 248], [45, 212, 191], [244, 114, 182]];
const [COLOURS, FLASH, BACKGROUND] = [[DISK, RAM, RAM, VRAM], [255, 244, 200], "#080c16"];
const [DIMMEST, FAINTEST, FADE_MS] = [0.24, 0.04, 260];
const [LEFT, TOP, LARGE_CELL] = [26, 16, 9]; // pixels
const [canvas, tile] = [byId("cells"), new OffscreenCanvas(1, 1)];
const isCalm = matchMedia("(prefers-reduced-motion: reduce)");

let flashes = new Float32Array();
let [glows, drawnAt] = [new Float32Array(), 0];
let cursor;

function paint(isFlashing) {
  const image = new ImageData(experts.width, experts.layers.length);
  for (let expert = 0; expert < flashes.length; expert++) {
    const [colour, flash] = [COLOURS[experts.places[expert]], isFlashing * flashes[expert]];
    for (let part = 0; part < 3; part++) {
      image.data[4 * expert + part] = colour[part] * glows[expert] * (1 - flash) + FLASH[part] * flash;
    }
    image.data[4 * expert + 3] = 255;
  }
  if (tile.width !== image.width || tile.height !== image.height) [tile.width, tile.height] = [image.width, image.height];
  tile.getContext("2d").putImageData(image, 0, 0);
}

/** Where cells are large, a flash is a spark inside one, which leaves its colour to be seen. */
function drawSparks(context, across, down) {
  context.fillStyle = `rgb(${FLASH})`;
  for (const [expert, flash] of flashes.entries()) {
    if (flash < FAINTEST) continue;
    const [x, y] = [LEFT + ((expert % experts.width) + 0.5) * across, TOP + (Math.floor(expert / experts.width) + 0.5) * down];
    context.globalAlpha = Math.min(1, 3 * flash);
    context.beginPath();
    context.arc(x, y, 0.34 * Math.min(across, down) * Math.sqrt(flash), 0, 2 * Math.PI);
    context.fill();
  }
  context.globalAlpha = 1;
}

const cellSize = () => [(canvas.clientWidth - LEFT) / experts.width, (canvas.clientHeight - TOP) / experts.layers.length];

function drawAxes(context, across, down) {
  const every = (cell, least) => 2 ** Math.max(0, Math.ceil(Math.log2(least / cell)));
  Object.assign(context, { font: "10px Inter, system-ui", fillStyle: "#94a1b9", textAlign: "right", textBaseline: "middle" });
  for (let row = 0; row < experts.layers.length; row += every(down, 18)) {
    context.fillText(experts.layers[row], LEFT - 6, TOP + (row + 0.5) * down);
  }
  context.textAlign = "center";
  for (let column = 0; column < experts.width; column += every(across, 36)) {
    context.fillText(column, LEFT + (column + 0.5) * across, TOP / 2 - 1);
  }
}

const redraw = animated(canvas, (context, width, height, now) => {
  if (!experts.width) return showExpert();
  const [across, down] = cellSize();
  const [fading, hasSparks] = [Math.exp(-Math.min(50, now - drawnAt) / FADE_MS), Math.min(across, down) >= LARGE_CELL];
  flashes = flashes.map((flash) => (flash < FAINTEST ? 0 : flash * fading));
  paint(!hasSparks);
  drawnAt = now;
  context.imageSmoothingEnabled = across * devicePixelRatio < 1;
  context.drawImage(tile, LEFT, TOP, width - LEFT, height - TOP);
  context.fillStyle = BACKGROUND;
  const gap = Math.min(across, down) > 12 ? 2 : 1;
  for (let x = 1; across > 5 && x < experts.width; x++) context.fillRect(Math.round(LEFT + x * across) - 1, TOP, gap, height);
  for (let y = 1; down > 5 && y < experts.layers.length; y++) context.fillRect(LEFT, Math.round(TOP + y * down) - 1, width, gap);
  if (hasSparks) drawSparks(context, across, down);
  drawAxes(context, across, down);
  const [x, y] = [LEFT + (cursor % experts.width) * across, TOP + Math.floor(cursor / experts.width) * down];
  Object.assign(context, { strokeStyle: "#fff", lineWidth: 2 });
  if (cursor !== undefined) context.strokeRect(x, y, across, down);
  showExpert(cursor, canvas, x + across / 2, y + down / 2);
  return flashes.some(Boolean);
});

function point(expert) {
  cursor = expert;
  redraw();
}

function moveTo(row, column) {
  const within = (value, length) => Math.max(0, Math.min(length - 1, Math.floor(value)));
  point(within(row, experts.layers.length) * experts.width + within(column, experts.width));
}

canvas.onpointermove = canvas.onpointerdown = ({ offsetX, offsetY }) => {
  const [across, down] = cellSize();
  moveTo((offsetY - TOP) / down, (offsetX - LEFT) / across);
};
canvas.onpointerleave = ({ pointerType }) => pointerType === "touch" || point(undefined);
canvas.onblur = () => point(undefined);
canvas.onfocus = () => point(cursor ?? 0);
canvas.onkeydown = (event) => {
  const moves = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1], Home: [0, -Infinity], End: [0, Infinity] };
  const [move, step, at] = [moves[event.key], event.shiftKey ? 8 : 1, cursor ?? 0];
  if (event.key === "Escape") point(undefined);
  if (!move) return;
  event.preventDefault();
  moveTo(Math.floor(at / experts.width) + step * move[0], (at % experts.width) + step * move[1]);
};

/** `routed` is how many tokens have just chosen each expert. */
export function showBrain(routed, hasVram) {
  const { heat, layers, width } = experts;
  const most = (values) => values.reduce((a, b) => Math.max(a, b), 1);
  const [hottest, busiest] = [most(heat), most(routed ?? [])];
  glows = Float32Array.from(heat, (value) => DIMMEST + (1 - DIMMEST) * (value / hottest) ** 0.65);
  if (!routed || flashes.length !== heat.length) flashes = new Float32Array(heat.length);
  routed?.forEach((tokens, expert) => (flashes[expert] = Math.max(flashes[expert], ((isCalm.matches ? 0.3 : 1) * tokens) / busiest)));
  byId("brain-title").textContent = width ? `${count(heat.length)} experts: ${layers.length} layers of ${width}` : experts.isDense ? "This model has no experts" : "Brain";
  const keys = [[VRAM, "VRAM"], [RAM, "RAM"], [DISK, "Disk only"], [FLASH, "Just chosen"]].slice(hasVram ? 0 : 1);
  fill(byId("brain-legend"), keys.map(([colour, name]) => keyed(`rgb(${colour})`, name)), "Brighter is hotter");
  redraw();
}
