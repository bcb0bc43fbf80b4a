// The page's Markdown reader. With FUZZ_SECONDS it goes on, from random seeds, for that long.

import assert from "node:assert/strict";
import { test } from "node:test";

import { parse } from "../../attestation/client/page/markdown.js";

const TAGS = "p h3 h4 hr pre code strong em ul ol li blockquote table tr th td".split(" ");
const PIECES = ["\n", "\n\n", "\r\n", " ", "  ", "*", "**", "_", "`", "```", "~~~", "# ", "> ", "- ", "1. ", "|", "|-|", "---", "\\", "[", "](", ")", "![", "<b>", "\u2028", "\ud83d"];

const shown = (tree) => (typeof tree === "string" ? tree : `${tree.tag}(${tree.children.map(shown).join("")})`);

test("what models write is read", () => {
  const cases = {
    "A **b *c*** `*d*` snake_case_name 2 * 3 * 4": "p(A strong(b em(c)) code(*d*) snake_case_name 2 * 3 * 4)",
    "# A\n```py\n<b>\n\n*c*": "h3(A)pre(<b>\n\n*c*)",
    "1. a\n   - b\n2. c\n\n> d": "ol(li(p(a)ul(li(p(b))))li(p(c)))blockquote(p(d))",
    "| a | b |\r\n| - | - |\r\n| 1 | 2 |": "table(tr(th(a)th(b))tr(td(1)td(2)))",
    "[a](javascript:b) ![c](//d)": "p(a code(javascript:b) [image: c] code(//d))",
  };
  for (const [text, expected] of Object.entries(cases)) assert.equal(parse(text).map(shown).join(""), expected);
});

function check(seed) {
  let state = seed;
  const below = (limit) => ((state = (Math.imul(state, 1664525) + 1013904223) >>> 0) >>> 8) % limit;
  const piece = () => PIECES[below(PIECES.length)].repeat(below(40) ? 1 : below(300));
  // Too long to be taken for the language of a fence, which is dropped.
  const word = "x".repeat(81);
  const text = Array.from({ length: below(60) }, () => (below(5) ? piece() : word)).join("");
  const walk = (tree, depth) => {
    if (typeof tree === "string") return tree;
    assert.ok(TAGS.includes(tree.tag) && depth < 20, `seed ${seed}`);
    assert.ok(Object.keys(tree).every((key) => ["tag", "children", "start"].includes(key)));
    return tree.children.map((child) => walk(child, depth + 1)).join("");
  };
  const kept = parse(text).map((tree) => walk(tree, 0)).join("");
  // What follows the mark that closes a fence is dropped too.
  if (!/```|~~~/.test(text)) assert.equal(kept.split(word).length, text.split(word).length, `seed ${seed}`);
}

test("any text gives only the few tags, to a bounded depth, and loses no word", () => {
  for (let seed = 0; seed < 3000; seed++) check(seed);
  const end = Date.now() + 1000 * Number(process.env.FUZZ_SECONDS ?? 0);
  while (Date.now() < end) check(Math.floor(Math.random() * 2 ** 32));
});
