// What the mouse and fingers do to a canvas: point, drag, and pan and pinch with two fingers.

const TAP_PIXELS = 6; // a pointer that has moved farther is dragging

/** Calls `point(spot, isTap)`, `drag(dx, dy, event)`, and the view's `pan(dx, dy)` and `zoomBy(factor, spot)`, in the canvas's pixels. */
export function onGestures(canvas, { point, drag, view }) {
  const pressed = new Map(); // each pointer's latest spot
  let isDragging = false;

  function spotOf({ clientX, clientY }) {
    const { left, top } = canvas.getBoundingClientRect();
    return { x: clientX - left, y: clientY - top };
  }

  function pinch(from, to, other) {
    const distance = ({ x, y }) => Math.max(1, Math.hypot(x - other.x, y - other.y));
    view.pan((to.x - from.x) / 2, (to.y - from.y) / 2);
    view.zoomBy(distance(to) / distance(from), { x: (to.x + other.x) / 2, y: (to.y + other.y) / 2 });
  }

  canvas.onpointerdown = (event) => {
    if (event.button === 2) return; // its menu would swallow the release
    if (event.pointerType !== "touch") canvas.setPointerCapture(event.pointerId); // a finger is captured anyway
    pressed.set(event.pointerId, spotOf(event));
    isDragging = pressed.size > 1;
  };
  canvas.onpointermove = (event) => {
    const [from, to] = [pressed.get(event.pointerId), spotOf(event)];
    if (!from) return event.pointerType === "touch" || point(to, false);
    isDragging ||= Math.hypot(to.x - from.x, to.y - from.y) > TAP_PIXELS;
    if (!isDragging) return;
    const other = [...pressed.values()].find((spot) => spot !== from);
    pressed.set(event.pointerId, to);
    point(undefined);
    if (other) pinch(from, to, other);
    else drag(to.x - from.x, to.y - from.y, event);
  };
  canvas.onpointerup = (event) => {
    if (pressed.delete(event.pointerId) && !isDragging) point(spotOf(event), event.pointerType === "touch");
  };
  canvas.onpointercancel = ({ pointerId }) => pressed.delete(pointerId);
  canvas.onpointerleave = ({ pointerType }) => pointerType === "touch" || point(undefined);
  canvas.onwheel = (event) => {
    if (view.zoomBy(Math.exp(-event.deltaY / (event.ctrlKey ? 150 : 600)), spotOf(event))) event.preventDefault(); // or it scrolls the page
  };
}

/** Each key's action, while the focus is anywhere within the node. */
export function onKeys(node, actions) {
  node.onkeydown = (event) => {
    if (!actions[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    actions[event.key](event);
  };
}
