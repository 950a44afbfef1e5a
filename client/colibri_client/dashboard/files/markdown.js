// The Markdown that models write, as nodes. It may be cut off anywhere. HTML and TeX stay text, and no image is fetched.

import { el } from "./dom.js";

const DEEPEST = 12; // past this, lists, quotes and emphasis stay as they are written

const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,})/;
const DISPLAY_MATHS = /^ *(\$\$|\\\[) *$/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( {0,3})(?:[-*+]|(\d{1,9})[.)])(?: +|$)/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;
// Spans are bounded, or a text full of openers would take quadratic time.
const SPAN = new RegExp(
  [
    /(?<maths>\$\$[^]{1,2000}?\$\$|\\\[[^]{1,2000}?\\\]|\\\(.{1,500}?\\\)|\$(?!\s)[^$\n]{1,300}(?<!\s)\$(?!\d))/,
    /\\(?<escaped>[\\`*_~|#>.[\]])/,
    /(?<ticks>`{1,3})(?<code>[^`].{0,1000}?)\k<ticks>/,
    /!?\[(?<label>[^\]\n]{0,300})\]\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"\n]{0,200}")?\)/,
    /(?<bare>https?:\/\/[^\s<>()*`]{0,2000}[^\s<>()*`.,;:!?"'])/,
    /(?<![\w)*])\*(?<slanted>[^\s*](?:[^*`\n]|`[^`\n]{1,300}`|\*\*[^*\n]{1,300}\*\*){0,1000})(?<!\s)\*/,
    /(?<mark>(?<![\w)*])\*{2,3}|~~|(?<![\p{L}\p{N}_])_{1,3})(?<inner>[^\s*_](?:.{0,1000}?[^\s*_])??(?:\*\*?(?=\k<mark>))?)\k<mark>(?!\*|(?<=_)[\p{L}\p{N}_])/u,
  ].map((each) => each.source).join("|"),
  "gu",
);

function link(target, children) {
  return el("a", { href: target, title: target, target: "_blank", rel: "noopener noreferrer" }, children);
}

function span({ 0: whole, groups: { maths, escaped, code, label, target, bare, slanted, mark, inner } }, depth) {
  if (maths) return maths;
  if (escaped) return escaped;
  if (code) return el("code", {}, code);
  if (bare) return link(bare, bare);
  if (target) return /^https?:\/\//i.test(target) ? link(target, inline(label || target, depth + 1)) : whole;
  if (slanted) return el("em", {}, inline(slanted, depth + 1));
  const content = inline(inner, depth + 1);
  if (mark.length === 3) return el("strong", {}, el("em", {}, content));
  return el(mark === "~~" ? "del" : mark.length === 2 ? "strong" : "em", {}, content);
}

function inline(text, depth) {
  const nodes = [];
  let end = 0;
  for (const match of depth < DEEPEST ? text.matchAll(SPAN) : []) {
    nodes.push(text.slice(end, match.index), span(match, depth));
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

const indentOf = (line) => line.search(/[^ ]|$/);
const dedent = (line, spaces) => line.slice(Math.min(spaces, indentOf(line)));

class Lines {
  constructor(lines) {
    this.lines = lines;
    this.at = 0;
  }

  peek(ahead = 0) {
    return this.lines[this.at + ahead];
  }

  take() {
    return this.lines[this.at++];
  }

  takeWhile(test) {
    const start = this.at;
    while (this.at < this.lines.length && test(this.peek())) this.at++;
    return this.lines.slice(start, this.at);
  }

  get isAtTable() {
    return this.peek().includes("|") && TABLE_RULE.test(this.peek(1) ?? "");
  }
}

function fenced(lines) {
  const [, indent, fence] = FENCE.exec(lines.take());
  const code = lines.takeWhile((line) => !line.trim().startsWith(fence) || line.trim().replaceAll(fence[0], ""));
  lines.take();
  return el("pre", {}, el("code", {}, code.map((line) => dedent(line, indent.length)).join("\n")));
}

function displayMaths(lines) {
  const all = [lines.take(), ...lines.takeWhile((line) => !/\$\$|\\\]/.test(line)), lines.take() ?? ""];
  return el("pre", {}, all.join("\n").trimEnd());
}

function list(lines, depth) {
  const [, indent, start] = ITEM.exec(lines.peek());
  const node = start ? el("ol", { start: Number(start) }) : el("ul");
  for (let match; (match = ITEM.exec(lines.peek() ?? "")) && !match[2] === !start; ) {
    const first = lines.take().slice(match[0].length);
    const rest = lines.takeWhile((line) => !line.trim() || indentOf(line) > indent.length + 1);
    node.append(el("li", {}, blocks([first, ...rest.map((line) => dedent(line, match[0].length))], depth + 1)));
  }
  return node;
}

function table(lines, depth) {
  const cellsOf = (line) => line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
  const row = (line, tag) => el("tr", {}, cellsOf(line).map((cell) => el(tag, {}, inline(cell.trim().replaceAll("\\|", "|"), depth))));
  const head = row(lines.take(), "th");
  lines.take();
  const body = lines.takeWhile((line) => line.includes("|")).map((line) => row(line, "td"));
  return el("div", { className: "table" }, el("table", {}, head, body));
}

function block(lines, depth) {
  const line = lines.peek();
  if (FENCE.test(line)) return fenced(lines);
  if (DISPLAY_MATHS.test(line)) return displayMaths(lines);
  if (indentOf(line) >= 4) return el("pre", {}, lines.takeWhile((each) => indentOf(each) >= 4).map((each) => each.slice(4)).join("\n"));
  if (RULE.test(line)) return lines.take() && el("hr");
  if (HEADING.test(line)) {
    const [, level, text] = HEADING.exec(lines.take());
    return el(`h${Math.min(6, level.length + 2)}`, {}, inline(text, depth));
  }
  if (QUOTE.test(line)) {
    const quoted = lines.takeWhile((each) => QUOTE.test(each)).map((each) => each.replace(QUOTE, ""));
    return el("blockquote", {}, blocks(quoted, depth + 1));
  }
  if (ITEM.test(line)) return list(lines, depth);
  if (lines.isAtTable) return table(lines, depth);
  const goesOn = (next) => next.trim() && !lines.isAtTable && ![FENCE, DISPLAY_MATHS, RULE, HEADING, QUOTE, ITEM].some((x) => x.test(next));
  return el("p", { dir: "auto" }, inline([lines.take(), ...lines.takeWhile(goesOn)].join("\n"), depth));
}

function blocks(source, depth) {
  if (depth >= DEEPEST) return [el("p", {}, source.join("\n"))];
  const lines = new Lines(source);
  const nodes = [];
  while (lines.takeWhile((line) => !line.trim()) && lines.peek() !== undefined) nodes.push(block(lines, depth));
  return nodes;
}

export const markdown = (text) => blocks(text.split(/\r?\n/), 0);
