// All that the page shows is built here, from nodes and text. Nothing is ever parsed as HTML.

export const byId = (id) => document.getElementById(id);

export function el(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) if (child) node.append(child);
  return node;
}

function updateText(old, text) {
  let same = text.startsWith(old.data) ? old.length : 0;
  while (same < old.length && old.data[same] === text[same]) same++;
  old.replaceData(same, old.length - same, text.slice(same));
}

function updateElement(old, wanted) {
  for (const name of old.getAttributeNames()) if (!wanted.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of wanted.attributes) {
    if (old.getAttribute(name) === value) continue;
    if (name === "style") old.style.cssText = wanted.style.cssText; // the page's policy forbids setting the attribute
    else old.setAttribute(name, value);
  }
  updateChildren(old, wanted);
}

function updateChildren(parent, source) {
  const [olds, wanted] = [[...parent.childNodes], [...source.childNodes]];
  for (const [index, child] of wanted.entries()) {
    const old = olds[index];
    if (!old) parent.append(child);
    else if (old.nodeName !== child.nodeName) old.replaceWith(child);
    else if (old.isEqualNode(child)) continue;
    else if (old instanceof Text) updateText(old, child.data);
    else updateElement(old, child);
  }
  for (const old of olds.slice(wanted.length)) old.remove();
}

/** Changes no more than it must, at any depth, so that a selection and the focus stay. Event handlers are not carried over. */
export function fill(parent, ...children) {
  const source = el("div", {}, ...children);
  source.normalize();
  updateChildren(parent, source);
}

export function swatch(colour, title = "") {
  const node = el("i", { title });
  node.style.background = colour;
  return node;
}

/** Parts are [amount, colour, title]. */
export function segments(parts) {
  const total = parts.reduce((sum, [amount]) => sum + amount, 0);
  return parts.filter(([amount]) => amount > 0).map(([amount, colour, title]) => {
    const node = swatch(colour, title);
    node.style.flexGrow = Math.ceil((1000 * amount) / total);
    return node;
  });
}

export const share = (part, whole, colour) => segments([[part, colour], [whole - part, "none"]]);
export const meter = (part, whole, colour) => el("div", { className: "bar thin" }, share(part, whole, colour));
export const keyed = (colour, text) => el("span", {}, swatch(colour), text);
export const fact = (name, value) => el("div", { className: "fact" }, el("span", { title: name }, name), el("span", {}, value));

export const count = (number) => number.toLocaleString("en");
export const percent = (fraction) => `${fraction > 0 && fraction < 1 ? Math.min(99.9, 100 * fraction).toFixed(1) : 100 * fraction}%`;
export const rounded = (number) => number.toFixed(number < 10 ? 2 : number < 100 ? 1 : 0);

export function size(bytes) {
  const power = Math.max(0, Math.min(4, Math.floor(Math.log2(bytes) / 10)));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** Returns a way to have the canvas drawn in the next frame. `draw` works in CSS pixels, and returns true for another. */
export function animated(canvas, draw) {
  let isDue = false;
  function frame(now) {
    const { clientWidth: width, clientHeight: height } = canvas;
    isDue = false;
    if (!width || !height) return;
    const pixels = [width, height].map((length) => Math.round(length * devicePixelRatio));
    if (canvas.width !== pixels[0] || canvas.height !== pixels[1]) [canvas.width, canvas.height] = pixels;
    const context = canvas.getContext("2d");
    context.reset();
    context.scale(devicePixelRatio, devicePixelRatio);
    if (draw(context, width, height, now)) request();
  }
  function request() {
    if (!isDue) requestAnimationFrame(frame);
    isDue = true;
  }
  new ResizeObserver(request).observe(canvas);
  return request;
}
