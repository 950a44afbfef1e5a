// Tokens and reads over the last minute, each against its own peak.

import { animated, byId, fill, keyed, rounded, size } from "./dom.js";

const SPAN_SECONDS = 60;
const canvas = byId("chart");

let points = [];

const peakOf = (name) => Math.max(0, ...points.map((point) => point[name]));

const redraw = animated(canvas, (context, width, height) => {
  const { color, borderColor } = getComputedStyle(canvas); // the style sheet's way to hand us the theme's colours
  for (const [name, colour] of points.length ? [["bytes", borderColor], ["tokens", color]] : []) {
    const [peak, line] = [peakOf(name) || 1, new Path2D()];
    const xOf = ({ age }) => width * (1 - age / SPAN_SECONDS);
    for (const point of points) line.lineTo(xOf(point), height - 1 - ((height - 4) * point[name]) / peak);
    Object.assign(context, { strokeStyle: colour, fillStyle: colour, lineWidth: 1.5, lineJoin: "round", globalAlpha: 1 });
    context.stroke(line);
    line.lineTo(width, height);
    line.lineTo(xOf(points[0]), height);
    context.globalAlpha = 0.12;
    context.fill(line);
  }
});

/** Each row has its age in seconds, and two rates. */
export function chart(rows) {
  points = rows.map(([age, tokens, bytes]) => ({ age, tokens, bytes }));
  const peaks = [keyed("var(--ram)", `up to ${rounded(peakOf("tokens"))} tokens/s`), keyed("var(--disk)", `up to ${size(peakOf("bytes"))}/s read`)];
  fill(byId("chart-legend"), peaks);
  redraw();
}
