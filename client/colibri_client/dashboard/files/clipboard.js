import { el } from "./dom.js";

const SHOWN_MS = 1500;

/** A page that another machine serves over plain HTTP has no `navigator.clipboard`. */
function copyFromField(text) {
  const [field, focused] = [el("textarea", { value: text, readOnly: true, className: "unseen" }), document.activeElement];
  document.body.append(field);
  field.select();
  const hasCopied = document.execCommand("copy");
  field.remove();
  focused.focus();
  return hasCopied;
}

/** Says beside the button whether it worked. */
export async function copy(text, button) {
  const { left, top, width } = button.getBoundingClientRect();
  const hasCopied = navigator.clipboard ? await navigator.clipboard.writeText(text).then(() => true, () => false) : copyFromField(text);
  const note = el("div", { className: "copied", role: "status" }, hasCopied ? "Copied" : "The browser refused");
  Object.assign(note.style, { left: `${left + width / 2}px`, top: `${top}px` });
  document.body.append(note);
  setTimeout(() => note.remove(), SHOWN_MS);
}

export function download(text, name) {
  const href = URL.createObjectURL(new Blob([text], { type: "text/markdown" }));
  el("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
