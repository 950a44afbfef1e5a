// From where the Atlas is seen.

const EYE_DISTANCE = 5;
const HOME = { yaw: 1.15, pitch: 0.35, zoom: 1, x: 0, y: 0 }; // x and y pan it, in pixels

const between = (least, value, most) => Math.max(least, Math.min(most, value));

export class Camera {
  #canvas;
  #onMove;

  constructor(canvas, onMove) {
    [this.#canvas, this.#onMove] = [canvas, onMove];
    Object.assign(this, HOME);
  }

  /** Returns a function from a place in space to a spot on the canvas. */
  projector(width, height) {
    const [cosYaw, sinYaw, cosPitch, sinPitch] = [this.yaw, this.pitch].flatMap((angle) => [Math.cos(angle), Math.sin(angle)]);
    const scale = 0.44 * Math.min(width, height) * this.zoom;
    return (place, spot = {}) => {
      const depth = place[2] * cosYaw - place[0] * sinYaw;
      spot.nearness = EYE_DISTANCE / (EYE_DISTANCE - place[1] * sinPitch - depth * cosPitch);
      spot.x = width / 2 + this.x + (place[0] * cosYaw + place[2] * sinYaw) * scale * spot.nearness;
      spot.y = height / 2 + this.y - (place[1] * cosPitch - depth * sinPitch) * scale * spot.nearness;
      return spot;
    };
  }

  turn(yaw, pitch) {
    this.yaw += yaw;
    this.pitch = between(-1.5, this.pitch + pitch, 1.5);
    this.#onMove();
  }

  pan(dx, dy) {
    const reach = 0.5 * Math.min(this.#canvas.clientWidth, this.#canvas.clientHeight) * this.zoom; // or it could be lost from view
    this.x = between(-reach, this.x + dx, reach);
    this.y = between(-reach, this.y + dy, reach);
    this.#onMove();
  }

  /** What lies at the spot stays there. Returns whether the zoom changed. */
  zoomBy(factor, spot) {
    const before = this.zoom;
    const [x, y] = spot ? [spot.x - this.#canvas.clientWidth / 2, spot.y - this.#canvas.clientHeight / 2] : [0, 0];
    this.zoom = between(0.5, before * factor, 12);
    this.pan((this.x - x) * (this.zoom / before - 1), (this.y - y) * (this.zoom / before - 1));
    return this.zoom !== before;
  }

  reset() {
    Object.assign(this, HOME);
    this.#onMove();
  }
}
