// The images for the next message: pasted, dropped or chosen. Each is kept as a data URL, which is how it is sent and stored.

import { byId, el, fill, size } from "./dom.js";

const TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const MAX_BYTES = 32 * 1024 * 1024; // the server's limit
const [list, picker] = [byId("attachments"), byId("picker")];

let [images, problem] = [[], ""];

export const thumbnail = (src) => el("img", { className: "thumbnail", src, alt: "An image" });
export const hasAttachments = () => images.length > 0;

function show() {
  const remover = (src, index) => el("button", { type: "button", value: index, title: "Remove", ariaLabel: `Remove image ${index + 1}` }, thumbnail(src));
  fill(list, images.map(remover), problem && el("p", { className: "error", role: "alert" }, problem));
}

/** Returns them, and leaves none. */
export function takeAttachments() {
  const taken = images;
  [images, problem] = [[], ""];
  show();
  return taken;
}

function dataUrlOf(file) {
  if (!TYPES.includes(file.type)) throw new Error("is not a PNG, JPEG, WebP or GIF file");
  if (file.size > MAX_BYTES) throw new Error(`is over the limit of ${size(MAX_BYTES)}`);
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error("can't be read"));
    reader.readAsDataURL(file);
  });
}

async function attach(files) {
  problem = "";
  for (const file of files) {
    try {
      const url = await dataUrlOf(file);
      images.push(url);
    } catch (error) {
      problem = `${file.name} ${error.message}.`;
    }
  }
  show();
}

byId("prompt").addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // Office programs put a picture of the copied text beside the text itself.
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attach([...files]);
});
byId("conversation").ondragover = (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
};
byId("conversation").ondrop = (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach([...event.dataTransfer.files]);
};
picker.accept = TYPES.join();
picker.onchange = () => attach([...picker.files]).then(() => (picker.value = ""));
byId("attach").onclick = () => picker.click();
list.onclick = ({ target }) => {
  if (!target.closest("button")) return;
  images.splice(Number(target.closest("button").value), 1);
  show();
  byId("prompt").focus();
};
