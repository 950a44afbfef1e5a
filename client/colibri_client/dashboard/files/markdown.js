// The Markdown that models write, as nodes. It may be cut off anywhere. HTML and TeX stay text, and no image is fetched.
// markdown-it parses it. The nodes are built here from its tokens, so that no string is ever parsed as HTML.

import { el } from "./dom.js";
import MarkdownIt from "./markdown-it.esm.min.mjs";

const DEEPEST = 40; // levels of lists, quotes and emphasis. Past it, the whole text is shown as it is written
// TeX, and the backslash that continues a line of code. Each is bounded, or a text of openers would take quadratic time.
const VERBATIM = /\\\n|\$\$[^]{1,2000}?\$\$|\\\[[^]{1,2000}?\\\]|\\\(.{1,500}?\\\)|\$(?!\s)[^$`\n]{1,300}(?<!\s)\$(?!\d)/y;
const DISPLAY_MATHS = new Map([["$$", "$$"], ["\\[", "\\]"]]);

function verbatim(state, isSilent) {
  VERBATIM.lastIndex = state.pos;
  const [text] = VERBATIM.exec(state.src) ?? [];
  if (!text || state.pos + text.length > state.posMax) return false;
  if (!isSilent) state.pending += text;
  state.pos += text.length;
  return true;
}

function displayMaths(state, start, end, isSilent) {
  const lineAt = (number) => state.getLines(number, number + 1, 0, false).trim();
  const closer = DISPLAY_MATHS.get(lineAt(start));
  if (!closer) return false;
  if (isSilent) return true;
  let last = start + 1;
  while (last < end && !lineAt(last).includes(closer)) last++;
  state.line = Math.min(last + 1, end);
  state.push("code_block", "code", 0).content = state.getLines(start, state.line, state.blkIndent, false);
  return true;
}

const parser = new MarkdownIt({ html: false, linkify: true, maxNesting: DEEPEST });
// These rules drop what the model wrote: indentation, `&amp;`, lines such as `[1]: source`, and a line of dashes.
parser.disable(["newline", "entity", "reference", "lheading"]);
parser.linkify.set({ fuzzyLink: false, fuzzyEmail: false }); // `main.py` is no site
parser.validateLink = (target) => /^https?:\/\//i.test(target);
parser.inline.ruler.before("escape", "verbatim", verbatim);
parser.block.ruler.before("fence", "maths", displayMaths, { alt: ["paragraph"] });

const link = (href, ...children) => el("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, ...children);

function codeBlock({ content, info }) {
  const copy = el("button", { className: "quiet", ariaLabel: "Copy the code" }, "Copy");
  copy.dataset.action = "copy-code";
  const bar = el("div", { className: "row" }, el("small", {}, info.trim()), copy);
  return el("div", { className: "code" }, bar, el("pre", {}, el("code", {}, content.replace(/\n$/, ""))));
}

function leaf(token) {
  switch (token.type) {
    case "inline":
      return nodesOf(token.children);
    case "fence":
    case "code_block":
      return codeBlock(token);
    case "code_inline":
      return el("code", {}, token.content);
    case "image":
      return link(token.attrGet("src"), token.content || token.attrGet("src"));
    case "hr":
      return el("hr");
    default:
      return token.content;
  }
}

/** The number is text, as it was written: `1945.` is as likely a year, and a list's own marker can't be selected. */
function numberedItem({ info, markup }, children) {
  const paragraphs = children[0]?.tagName === "P" ? children : [el("p"), ...children];
  paragraphs[0].prepend(el("span", { className: "number" }, `${info}${markup} `));
  return el("li", {}, paragraphs);
}

function numberedList(items) {
  const node = el("ol", { role: "list", dir: "auto" }, items);
  const widest = items.reduce((most, item) => Math.max(most, item.querySelector(".number").textContent.length), 0);
  node.style.setProperty("--number-width", `${widest}ch`);
  return node;
}

/** `before` is the node or the text that precedes it. */
function branch(token, children, before) {
  const { tag, markup } = token;
  switch (token.type) {
    case "em_open":
    case "strong_open": {
      // Models stress words with asterisks. `__init__` and `2*3*4` are code.
      const isCode = markup.startsWith("_") || (typeof before === "string" && /[\w)]$/.test(before));
      return isCode ? [markup, ...children, markup] : el(tag, {}, children);
    }
    case "link_open":
      return link(token.attrGet("href"), children.length ? children : token.attrGet("href"));
    case "heading_open":
      return el(`h${Math.min(6, markup.length + 2)}`, { dir: "auto" }, children);
    case "paragraph_open":
    case "bullet_list_open":
      return el(tag, { dir: "auto" }, children);
    case "ordered_list_open":
      return numberedList(children);
    case "list_item_open":
      return token.info ? numberedItem(token, children) : el(tag, {}, children);
    case "table_open":
      return el("div", { className: "table" }, el(tag, {}, children));
    case "th_open":
    case "td_open":
      return el(tag, { className: token.attrGet("style")?.replace("text-align:", "") ?? "" }, children);
    default:
      return el(tag, {}, children);
  }
}

function nodesOf(tokens) {
  const open = [{ children: [] }];
  for (const token of tokens) {
    if (open.length >= DEEPEST) throw new RangeError("nested too deeply");
    if (token.nesting > 0) {
      open.push({ token, children: [] });
      continue;
    }
    const closed = token.nesting < 0 && open.pop();
    const siblings = open.at(-1).children;
    const made = closed ? branch(closed.token, closed.children, siblings.at(-1)) : leaf(token);
    for (const node of [made].flat()) if (node) siblings.push(node);
  }
  return open[0].children;
}

export function markdown(text) {
  try {
    return nodesOf(parser.parse(text, {}));
  } catch (error) {
    if (!(error instanceof RangeError)) throw error;
    return [el("p", {}, text)];
  }
}
