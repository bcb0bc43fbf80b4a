// Reads the Markdown that models write. The result has only text and these few tags, with no
// attribute but a list's start, so a link or an image is just its label and its address.

/** @typedef {string | {tag: string, children: Tree[], start?: number}} Tree */

const MAX_DEPTH = 6;
// Every span is bounded, so that no text takes long to read.
const SPAN = /\\([!-/:-@[-`{-~])|`([^`]{1,400})`|\*\*(?!\s)(.{1,400}?)\*\*(?!\*)|\*(?![\s*])([^*]{1,400})(?<!\s)\*|(?<!\w)_(?!\s)([^_]{1,400})_(?!\w)|(!?)\[([^[\]]{0,400})\]\(([^\s()]{1,400})\)/gs;
const FENCE = /^\s{0,12}(`{3,12}|~{3,12})[^`]{0,80}$/;
const HEADING = /^(#{1,6}) (.*)/;
const ITEM = /^ {0,3}(?:[-*+]|(\d{1,9})[.)]) /;
const RULE = /^ {0,3}([-*_])\1{2,80} {0,8}$/;
const TABLE_RULE = /^(?=.{0,80}\|)(?=.{0,80}-)[ |:-]+$/;

/** @param {string} tag @param {Tree[]} children @returns {Tree} */
const node = (tag, children) => ({ tag, children });

/** @param {string} text @param {number} depth @returns {Tree[]} */
function spans(text, depth) {
  const found = [];
  let end = 0;
  for (const match of depth < MAX_DEPTH ? text.matchAll(SPAN) : []) {
    const [whole, escaped, code, strong, starred, lined, image, label, address] = match;
    found.push(text.slice(end, match.index));
    end = match.index + whole.length;
    if (escaped) found.push(escaped);
    else if (code) found.push(node("code", [code]));
    else if (strong) found.push(node("strong", spans(strong, depth + 1)));
    else if (starred ?? lined) found.push(node("em", spans(starred ?? lined, depth + 1)));
    else found.push(image ? `[image: ${label}] ` : `${label} `, node("code", [address]));
  }
  return [...found, text.slice(end)].filter((part) => part !== "");
}

/** @param {string} line @param {string} tag @param {number} depth */
function row(line, tag, depth) {
  const cells = line.trim().replace(/^\||\|$/g, "").split("|");
  return node("tr", cells.map((cell) => node(tag, spans(cell.trim(), depth))));
}

/** @param {string} text @param {number} [depth] @returns {Tree[]} */
export function parse(text, depth = 0) {
  if (depth >= MAX_DEPTH) return [text];
  const lines = text.split(/\r?\n/);
  /** @type {Tree[]} */
  const blocks = [];
  let at = 0;
  /** @param {(line: string) => unknown} belongs */
  const takeWhile = (belongs) => {
    const start = at;
    while (at < lines.length && belongs(lines[at])) at++;
    return lines.slice(start, at);
  };
  /** @param {string} line */
  const isText = (line) => line.trim() && !line.startsWith(">") && ![FENCE, HEADING, ITEM, RULE].some((it) => it.test(line));
  const startsTable = () => lines[at].includes("|") && TABLE_RULE.test(lines[at + 1] ?? "");

  while (at < lines.length) {
    const [fence, heading, item] = [FENCE, HEADING, ITEM].map((pattern) => pattern.exec(lines[at]));
    if (fence) {
      at++;
      blocks.push(node("pre", [takeWhile((line) => !line.trim().startsWith(fence[1])).join("\n")]));
      at++;
    } else if (heading) {
      // The page has the first two levels.
      blocks.push(node(heading[1].length < 3 ? "h3" : "h4", spans(lines[at++].slice(heading[1].length + 1), depth)));
    } else if (RULE.test(lines[at])) {
      blocks.push(node("hr", []));
      at++;
    } else if (item) {
      const items = [];
      for (let next; (next = ITEM.exec(lines[at] ?? "")) && !next[1] === !item[1]; ) {
        const [first, indent] = [lines[at++].slice(next[0].length), next[0].length];
        const rest = takeWhile((line) => !line.trim() || line.startsWith("  "));
        const inner = rest.map((line) => line.slice(Math.min(indent, line.length - line.trimStart().length)));
        items.push(node("li", parse([first, ...inner].join("\n"), depth + 1)));
      }
      blocks.push(item[1] ? { tag: "ol", children: items, start: Number(item[1]) } : node("ul", items));
    } else if (lines[at].startsWith(">")) {
      const quoted = takeWhile((line) => line.startsWith(">")).map((line) => line.replace(/^> ?/, ""));
      blocks.push(node("blockquote", parse(quoted.join("\n"), depth + 1)));
    } else if (startsTable()) {
      const head = row(lines[at], "th", depth);
      at += 2;
      blocks.push(node("table", [head, ...takeWhile((line) => line.includes("|")).map((line) => row(line, "td", depth))]));
    } else if (isText(lines[at])) {
      blocks.push(node("p", spans(takeWhile((line) => isText(line) && !startsTable()).join("\n"), depth)));
    } else {
      at++;
    }
  }
  return blocks;
}
