// Every expert as a cell, a row for each layer. The cells are one small image, scaled up, so 20,000 cost little.

import { animated, byId, count, fill, keyed } from "./dom.js";
import { experts, onCardClosed, showExpert } from "./experts.js";
import { onGestures, onKeys } from "./gestures.js";
import { Grid, LEFT, TOP } from "./grid.js";

const [DISK, RAM, VRAM] = [[129, 140, 248], [45, 212, 191], [244, 114, 182]];
const [COLOURS, FLASH, BACKGROUND] = [[DISK, RAM, RAM, VRAM], [255, 244, 200], "#080c16"];
const [DIMMEST, FAINTEST, FADE_MS] = [0.24, 0.04, 260];
const LARGE_CELL = 9; // pixels
const [canvas, tile] = [byId("cells"), new OffscreenCanvas(1, 1)];
const isCalm = matchMedia("(prefers-reduced-motion: reduce)");

let flashes = new Float32Array();
let [glows, drawnAt] = [new Float32Array(), 0];
let cursor;
const grid = new Grid(canvas, () => redraw());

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
    const { x, y } = grid.centreOf(expert, [across, down]);
    context.globalAlpha = Math.min(1, 3 * flash);
    context.beginPath();
    context.arc(x, y, 0.34 * Math.min(across, down) * Math.sqrt(flash), 0, 2 * Math.PI);
    context.fill();
  }
  context.globalAlpha = 1;
}

function drawAxes(context, across, down) {
  context.clearRect(0, 0, LEFT, canvas.clientHeight);
  context.clearRect(0, 0, canvas.clientWidth, TOP);
  const every = (cell, least) => 2 ** Math.max(0, Math.ceil(Math.log2(least / cell)));
  Object.assign(context, { font: "10px Inter, system-ui", fillStyle: "#94a1b9", textAlign: "right", textBaseline: "middle" });
  for (let row = 0; row < experts.layers.length; row += every(down, 18)) {
    const y = (row + 0.5) * down - grid.y;
    if (y > 0) context.fillText(experts.layers[row], LEFT - 6, TOP + y);
  }
  context.textAlign = "center";
  for (let column = 0; column < experts.width; column += every(across, 36)) {
    const x = (column + 0.5) * across - grid.x;
    if (x > 0) context.fillText(column, LEFT + x, TOP / 2 - 1);
  }
}

const redraw = animated(canvas, (context, width, height, now) => {
  if (!experts.width) return showExpert();
  grid.fit();
  canvas.classList.toggle("is-zoomed", grid.zoom > 1);
  const [across, down] = grid.cellSize;
  const [left, top] = [LEFT - grid.x, TOP - grid.y];
  const [fading, hasSparks] = [Math.exp(-Math.min(50, now - drawnAt) / FADE_MS), Math.min(across, down) >= LARGE_CELL];
  flashes = flashes.map((flash) => (flash < FAINTEST ? 0 : flash * fading));
  paint(!hasSparks);
  drawnAt = now;
  context.imageSmoothingEnabled = across * devicePixelRatio < 1;
  context.drawImage(tile, left, top, across * experts.width, down * experts.layers.length);
  context.fillStyle = BACKGROUND;
  const gap = Math.min(across, down) > 12 ? 2 : 1;
  for (let x = 1; across > 5 && x < experts.width; x++) context.fillRect(Math.round(left + x * across) - 1, TOP, gap, height);
  for (let y = 1; down > 5 && y < experts.layers.length; y++) context.fillRect(LEFT, Math.round(top + y * down) - 1, width, gap);
  if (hasSparks) drawSparks(context, across, down);
  drawAxes(context, across, down);
  const { x, y } = grid.centreOf(cursor);
  Object.assign(context, { strokeStyle: "#fff", lineWidth: 2 });
  if (cursor !== undefined) context.strokeRect(x - across / 2, y - down / 2, across, down);
  showExpert(cursor, canvas, x, y);
  return flashes.some(Boolean);
});

function point(expert) {
  cursor = expert;
  redraw();
}

const step = (rows, columns) => ({ shiftKey }) => {
  const [at, length] = [cursor ?? 0, shiftKey ? 8 : 1];
  if (!experts.width) return;
  point(grid.expertIn(Math.floor(at / experts.width) + length * rows, (at % experts.width) + length * columns));
  grid.reveal(cursor);
};
const zoomBy = (factor) => () => grid.zoomBy(factor, grid.centreOf(cursor ?? 0));
const unpoint = () => point(undefined);

onGestures(canvas, {
  point(spot, isTap) {
    const expert = spot && experts.width ? grid.expertAt(spot) : undefined;
    point(isTap && expert === cursor ? undefined : expert);
  },
  drag: (dx, dy) => grid.pan(dx, dy),
  view: grid,
});
onKeys(canvas, {
  ArrowUp: step(-1, 0),
  ArrowDown: step(1, 0),
  ArrowLeft: step(0, -1),
  ArrowRight: step(0, 1),
  Home: step(0, -Infinity),
  End: step(0, Infinity),
  "+": zoomBy(1.25),
  "=": zoomBy(1.25),
  "-": zoomBy(0.8),
  Escape: unpoint,
});
onCardClosed(unpoint);
canvas.onblur = unpoint;
canvas.onfocus = () => canvas.matches(":focus-visible") && point(cursor ?? 0);

/** `routed` is how many tokens have just chosen each expert. */
export function showBrain(routed, hasVram, progress) {
  const { heat, layers, width } = experts;
  const most = (values) => values.reduce((a, b) => Math.max(a, b), 1);
  const [hottest, busiest] = [most(heat), most(routed ?? [])];
  glows = Float32Array.from(heat, (value) => DIMMEST + (1 - DIMMEST) * (value / hottest) ** 0.65);
  if (!routed || flashes.length !== heat.length) flashes = new Float32Array(heat.length);
  routed?.forEach((tokens, expert) => (flashes[expert] = Math.max(flashes[expert], ((isCalm.matches ? 0.3 : 1) * tokens) / busiest)));
  byId("brain-title").textContent = width ? `${count(heat.length)} experts: ${layers.length} layers of ${width}` : experts.isDense ? "This model has no experts" : "Brain";
  byId("brain-progress").hidden = !progress;
  byId("brain-help").hidden = Boolean(progress);
  fill(byId("brain-progress"), progress?.text);
  const keys = [[VRAM, "VRAM"], [RAM, "RAM"], [DISK, "Disk only"], [FLASH, "Just chosen"]].slice(hasVram ? 0 : 1);
  fill(byId("brain-legend"), keys.map(([colour, name]) => keyed(`rgb(${colour})`, name)), "Brighter is hotter");
  redraw();
}
