// Where the Brain's cells lie on its canvas, as it is zoomed and panned. All lengths are in pixels.

import { experts } from "./experts.js";

export const [LEFT, TOP] = [26, 16]; // for the axes
const LARGEST_CELL = 48;

const upTo = (value, most) => Math.max(0, Math.min(most, value));

export class Grid {
  zoom = 1;
  x = 0; // how far the cells are scrolled
  y = 0;
  #canvas;
  #onMove;

  constructor(canvas, onMove) {
    [this.#canvas, this.#onMove] = [canvas, onMove];
  }

  get #room() {
    return [this.#canvas.clientWidth - LEFT, this.#canvas.clientHeight - TOP];
  }

  get cellSize() {
    const [width, height] = this.#room;
    return [(this.zoom * width) / experts.width, (this.zoom * height) / experts.layers.length];
  }

  centreOf(expert, [across, down] = this.cellSize) {
    const [row, column] = [Math.floor(expert / experts.width), expert % experts.width];
    return { x: LEFT - this.x + (column + 0.5) * across, y: TOP - this.y + (row + 0.5) * down };
  }

  /** The nearest, if there is no such cell. */
  expertIn(row, column) {
    return upTo(Math.floor(row), experts.layers.length - 1) * experts.width + upTo(Math.floor(column), experts.width - 1);
  }

  expertAt({ x, y }) {
    const [across, down] = this.cellSize;
    return this.expertIn((y - TOP + this.y) / down, (x - LEFT + this.x) / across);
  }

  /** Leaves no gap at any edge. */
  fit() {
    const [width, height] = this.#room;
    this.x = upTo(this.x, (this.zoom - 1) * width);
    this.y = upTo(this.y, (this.zoom - 1) * height);
  }

  pan(dx, dy) {
    this.x -= dx;
    this.y -= dy;
    this.fit();
    this.#onMove();
  }

  /** What lies at the spot stays there. Returns whether the zoom changed. */
  zoomBy(factor, { x, y }) {
    if (!experts.width) return false;
    const before = this.zoom;
    const most = Math.max(1, LARGEST_CELL / Math.min(...this.cellSize));
    this.zoom = Math.max(1, before * Math.min(factor, most));
    this.pan((x - LEFT + this.x) * (1 - this.zoom / before), (y - TOP + this.y) * (1 - this.zoom / before));
    return this.zoom !== before;
  }

  reveal(expert) {
    const [{ x, y }, [across, down], [width, height]] = [this.centreOf(expert), this.cellSize, this.#room];
    const [left, top] = [x - LEFT - across / 2, y - TOP - down / 2];
    this.pan(upTo(left, width - across) - left, upTo(top, height - down) - top);
  }
}
