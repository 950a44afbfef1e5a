// Tokens and reads over the last minute, each against its own peak.

import { animated, byId, fill, keyed, rounded, size } from "./dom.js";

const SPAN_MS = 60_000;
const canvas = byId("chart");

let points = [];

const peakOf = (name) => Math.max(0, ...points.map((point) => point[name]));

const redraw = animated(canvas, (context, width, height) => {
  const { color, borderColor } = getComputedStyle(canvas); // the style sheet's way to hand us the theme's colours
  for (const [name, colour] of points.length ? [["bytes", borderColor], ["tokens", color]] : []) {
    const [peak, line] = [peakOf(name) || 1, new Path2D()];
    const xOf = ({ at }) => width * (1 - (points.at(-1).at - at) / SPAN_MS);
    for (const point of points) line.lineTo(xOf(point), height - 1 - ((height - 4) * point[name]) / peak);
    Object.assign(context, { strokeStyle: colour, fillStyle: colour, lineWidth: 1.5, lineJoin: "round", globalAlpha: 1 });
    context.stroke(line);
    line.lineTo(width, height);
    line.lineTo(xOf(points[0]), height);
    context.globalAlpha = 0.12;
    context.fill(line);
  }
});

/** Both are rates. */
export function chart(at, tokens, bytes) {
  points = [...points.filter((point) => at - point.at < SPAN_MS), { at, tokens, bytes }];
  const peaks = [keyed("var(--ram)", `up to ${rounded(peakOf("tokens"))} tokens/s`), keyed("var(--disk)", `up to ${size(peakOf("bytes"))}/s read`)];
  fill(byId("chart-legend"), peaks);
  redraw();
}
