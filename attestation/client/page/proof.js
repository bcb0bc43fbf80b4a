// Draws the verdict, the chain that leads to it, and what it does and does not protect.

import { describe } from "./api.js";
import { byId, make } from "./dom.js";

/** @import {Appraisal, Check, State} from "./state.js" */

const MARKS = { good: "✓", warn: "!", bad: "✕", idle: "–" };

/** @param {Appraisal | undefined} appraisal @param {string} code */
const warns = (appraisal, code) => appraisal?.warnings.some((warning) => warning.code === code) ?? false;

/** Each step's name, and what it means if it holds. @param {Appraisal} appraisal */
function steps(appraisal) {
  const { platform, claims } = appraisal;
  const simulated = platform === "simulated";
  const maker = { "sev-snp": "AMD", tdx: "Intel" }[platform ?? ""] ?? "The chip’s maker";
  const models = (claims?.models ?? (claims ? [claims.model] : [])).map((model) => model.name).join(", ");
  return /** @type {[Check["stage"], string, string][]} */ ([
    ["root", "The chip’s maker", simulated ? "A simulator stands in for AMD or Intel. Whoever runs it can sign anything." : `${maker} vouches for the chip, with a key that this proxy already knew.`],
    ["chip", "The chip", simulated ? "There is no confidential chip here. Its report was made in software." : "It signed a report: it is genuine, and keeps this machine’s memory from the operator."],
    ["gpu", "The graphics card", simulated ? "Its report was made in software too." : "NVIDIA vouches for the card, and it is in confidential mode."],
    ["image", "The software", "The report names exactly what was started, and your policy trusts that."],
    ["models", "The models", `That software loaded ${models}, and your policy trusts the files.`],
    ["cell", "Your cell", "It gave you processes of your own, and this connection ends inside them."],
  ]);
}

/** Advice names a policy's keys in backticks. */
const advise = (advice = "") => advice.split("`").map((part, index) => (index % 2 ? make("code", part) : part));

/** @param {Check} check */
function drawCheck({ result, text, title = "", expected = "", seen = "", advice }) {
  if (result === "passed") return make("li.good", make("strong", "Passed: "), text);
  if (result === "unchecked") return make("li.warn", make("strong", "Not checked: "), text);
  const finding = make("dl", make("dt", "Expected"), make("dd", make("code", expected)), make("dt", "Seen"), make("dd", make("code", seen)));
  return make("li.bad", make("strong", `Failed: ${title}`), finding, ...advise(advice));
}

/** @param {Appraisal} appraisal */
function drawChain(appraisal) {
  const list = byId("chain");
  const opened = [...list.querySelectorAll("details")].filter((step) => step.open).map((step) => step.id);
  let isBroken = false;
  const items = steps(appraisal).flatMap(([stage, name, meaning]) => {
    const checks = appraisal.checks.filter((check) => check.stage === stage);
    if (stage === "gpu" && !checks.length) return [];
    const failed = checks.find((check) => check.result === "refused");
    const unchecked = checks.filter((check) => check.result === "unchecked");
    /** @returns {[keyof typeof MARKS, string, string]} */
    const judge = () => {
      if (failed) return ["bad", "Failed", describe(failed.title)];
      if (isBroken || !checks.length) return ["idle", "Unproven", "This rests on a step that failed."];
      if (unchecked.length === checks.length) return ["warn", "Not checked", "Your policy does not ask for this step."];
      if (appraisal.platform === "simulated") return ["warn", "Simulated", meaning];
      return ["good", unchecked.length ? `Passed, ${unchecked.length} not checked` : "Passed", meaning];
    };
    const [tone, badge, text] = judge();
    isBroken ||= failed !== undefined;
    const mark = make("span.mark", MARKS[tone]);
    mark.ariaHidden = "true";
    const summary = make("summary", mark, make("span", make("strong", name), make("span.badge", badge), make("span.faint", text)));
    const step = make("details", summary, make("ul.checks", ...(checks.length ? checks.map(drawCheck) : [make("li", "No check got this far.")])));
    step.id = `step-${stage}`;
    step.toggleAttribute("open", tone === "bad" || opened.includes(step.id));
    return [make(`li.${tone}`, step)];
  });
  list.replaceChildren(...items);
}

/** @param {Appraisal} appraisal */
function drawProtection(appraisal) {
  const { claims } = appraisal;
  const simulated = warns(appraisal, "Simulated");
  const openGpu = claims?.device === "cuda" && !claims.gpu;
  const seconds = (claims?.wipe_delay_ms ?? 0) / 1000;
  /** @type {[boolean, string, string, string?][]} */
  const threats = [
    [!simulated && !openGpu, "The operator", "cannot read your prompts, replies, cache or adapters.", simulated ? "can read everything, since no hardware stops it." : "can read the graphics card’s memory, since that is not attested."],
    [!warns(appraisal, "SharedEngine"), "Other tenants", "share no process and no cache with you.", "share an engine with you, and a flaw in it could show them your text."],
    [!warns(appraisal, "UnshapedTraffic"), "The network", "sees only encrypted, padded messages.", "sees the length of each word, which can give the text away."],
    [!warns(appraisal, "LongWipeDelay"), "Leftovers", `are wiped within ${seconds} seconds of each reply.`, `stay in memory for up to ${seconds} seconds after each reply.`],
    [false, "Being noticed.", "The operator sees when you work and roughly how much, and can stop the service."],
    [false, "This computer.", "The proxy and your browser see what you type."],
    [false, "Flaws and physical attacks", "on the chip or the trusted software."],
  ];
  for (const [id, holds] of /** @type {const} */ ([["protected", true], ["exposed", false]])) {
    const listed = threats.filter((threat) => threat[0] === holds);
    byId(id).replaceChildren(...listed.map(([, who, text, otherwise = text]) => make("li", make("strong", who), ` ${holds ? text : otherwise}`)));
  }
}

/** @param {State} state @returns {[keyof typeof MARKS, string, ...(Node | string)[]]} */
function verdict({ verdict, appraisal, endpoint = "The appliance", message }) {
  if (verdict === "unreachable") {
    return ["idle", "No answer", describe(message), "Nothing is sent until the appliance has proved itself again."];
  } else if (verdict === "refused") {
    const failed = appraisal?.checks.filter((check) => check.result === "refused") ?? [];
    const advice = new Map(failed.map((check) => [check.title, check.advice]));
    const reasons = [...advice].map(([title, text]) => make("span", make("strong", describe(title)), " ", ...advise(text)));
    return ["bad", "Refused: do not use this appliance", `${endpoint} failed your policy, so the proxy sends it no key and no prompt.`, ...(reasons.length ? reasons : [describe(message)])];
  }
  const others = (appraisal?.warnings ?? []).filter((it) => it.code !== "Simulated").map((it) => describe(it.text));
  if (warns(appraisal, "Simulated")) {
    return ["warn", "Simulated: nothing here is private", `${endpoint} met your policy, but no hardware stands behind its proof. Whoever runs it can read everything.`, ...others];
  }
  const text = `${endpoint} proved its hardware, software and models before it was sent anything.`;
  const isWeak = others.length > 0 || (appraisal?.claims?.device === "cuda" && !appraisal.claims.gpu);
  return isWeak ? ["warn", "Verified, with weaknesses", text, ...others] : ["good", "Verified: this appliance is confidential", text];
}

let drawn = "";

/** @param {State} state */
export function drawProof(state) {
  const { appraisal } = state;
  // Drawing the same again would take the keyboard's focus, and be read out again.
  const shown = JSON.stringify([state.verdict, state.message, appraisal]);
  if (shown === drawn) return;
  drawn = shown;
  const [tone, title, ...paragraphs] = verdict(state);
  document.title = `${title.split(/[:,]/)[0]} · Anchorite`;
  byId("verdict").className = `card ${tone}`;
  byId("verdict-mark").textContent = MARKS[tone];
  byId("verdict-title").textContent = title;
  byId("verdict-text").replaceChildren(...paragraphs.map((text) => make("p", text)));
  byId("simulated").hidden = !warns(appraisal, "Simulated");
  byId("proof").hidden = !appraisal;
  byId("protection").hidden = state.verdict !== "verified";
  if (appraisal) {
    drawChain(appraisal);
    drawProtection(appraisal);
  }
}
