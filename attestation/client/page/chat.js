// The conversation. It lives in this page's memory, unless the person asks to keep it.

import { describe } from "./api.js";
import { byId, make, typed } from "./dom.js";
import { parse } from "./markdown.js";
import { checkReceipt, stream } from "./reply.js";

/** @import {Tree} from "./markdown.js" */
/** @import {Message} from "./reply.js" */
/** @import {State} from "./state.js" */

const [log, model, draft] = [byId("messages"), typed("model", HTMLSelectElement), typed("draft", HTMLTextAreaElement)];
const [send, keep] = [typed("send", HTMLButtonElement), typed("keep", HTMLInputElement)];

/** @type {Message[]} */
let messages = [];
/** @type {AbortController | null} */
let running = null;
/** Where this user's conversation is kept, if it is. */
let storageKey = "";
let canSend = false;

/** @param {Tree} tree @returns {Node | string} */
function toNode(tree) {
  if (typeof tree === "string") return tree;
  const element = make(tree.tag);
  tree.children.forEach((child) => element.append(toNode(child)));
  if (element instanceof HTMLOListElement) element.start = tree.start ?? 1;
  return element;
}

/** Makes a change, and follows it unless the person has scrolled up. @param {() => void} change */
function following(change) {
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

/** Adds a message to the page. `redraw` shows what it has become. @param {Message} message */
function show(message) {
  const [thoughts, answer, facts] = [make("div"), make("div.answer"), make("div.facts.faint")];
  const thinking = make("details.thinking.faint", make("summary", "Thinking"), thoughts);
  const element = message.role === "user" ? make("div.user", message.content) : make("div.reply", thinking, answer, facts);
  const redraw = () => following(() => {
    thinking.hidden = !message.thinking;
    thoughts.textContent = message.thinking ?? "";
    answer.replaceChildren();
    parse(message.content).forEach((block) => answer.append(toNode(block)));
    facts.replaceChildren(...(message.facts ?? []).map((fact) => make("span", fact)));
  });
  log.append(element);
  redraw();
  log.scrollTop = log.scrollHeight;
  return { element, redraw };
}

/** @param {string} label @param {string} name @param {string} text */
function saveButton(label, name, text) {
  const button = make("button.quiet", label);
  button.onclick = () => {
    const href = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
    Object.assign(document.createElement("a"), { href, download: name }).click();
    URL.revokeObjectURL(href);
  };
  return button;
}

/** @param {string} request @param {string} body */
async function receiptRow(request, body) {
  try {
    const { id, accepted, simulated, reasons, record } = await checkReceipt(request, body);
    if (!accepted) throw new Error(reasons.join("; "));
    const badge = simulated ? make("span.badge.warn", "✓ Receipt checked (simulated)") : make("span.badge.good", "✓ Receipt checked");
    const files = [["receipt", "json", record], ["request", "request", request], ["reply", "reply", body]];
    return make("div.facts.receipt", badge, ...files.map(([what, ending, text]) => saveButton(`Save ${what}`, `${id}.${ending}`, text)));
  } catch (error) {
    return make("div.facts.receipt", make("span.badge.bad", `No good receipt: ${describe(error)}`));
  }
}

function store() {
  if (!storageKey) return;
  try {
    if (keep.checked) localStorage.setItem(storageKey, JSON.stringify({ version: 1, messages }));
    else localStorage.removeItem(storageKey);
  } catch {
    keep.checked = false;
    log.append(make("p.error", "This browser has no room to keep the conversation."));
  }
}

function drawButtons() {
  send.textContent = running ? "Stop" : "Send";
  send.disabled = !running && !canSend;
  draft.disabled = model.disabled = !canSend;
  log.ariaBusy = String(running !== null);
}

/** @param {string} content */
async function ask(content) {
  const conversation = messages;
  /** @type {Message[]} */
  const [question, reply] = [{ role: "user", content }, { role: "assistant", content: "", facts: [model.value] }];
  const turns = [...conversation, question].map(({ role, content }) => ({ role, content }));
  const request = JSON.stringify({ model: model.value, messages: turns, stream: true, stream_options: { include_usage: true } });
  const [asked, { element, redraw }, { signal }] = [show(question), show(reply), (running = new AbortController())];
  drawButtons();
  let [frame, body, failure] = [0, "", ""];
  try {
    body = await stream(request, reply, signal, () => (frame ||= requestAnimationFrame(() => ((frame = 0), redraw()))));
  } catch (error) {
    if (signal.aborted) reply.facts?.push("stopped, so it has no receipt");
    else failure = describe(error);
  }
  cancelAnimationFrame(frame);
  redraw();
  running = null;
  drawButtons();
  if (reply.content || !failure) {
    conversation.push(question, reply);
  } else {
    // Nothing came of it, so the question goes back to be sent again.
    asked.element.remove();
    element.replaceChildren();
    draft.value ||= content;
  }
  store();
  const ending = failure ? [make("p.error", failure)] : body ? [await receiptRow(request, body)] : [];
  following(() => element.append(...ending));
}

/** @param {Message[]} kept */
function begin(kept) {
  running?.abort();
  messages = kept;
  log.replaceChildren();
  messages.forEach(show);
}

/** Leaves nothing of this user on the page. */
export function closeChat() {
  storageKey = draft.value = "";
  begin([]);
}

/** @param {State} state */
export function drawChat({ verdict, models = [], tenant, user }) {
  const chats = models.filter((it) => it.kind === "chat");
  if (verdict === "verified" && chats.map((it) => it.id).join() !== [...model.options].map((it) => it.value).join()) {
    const chosen = model.value;
    model.replaceChildren(...chats.map(({ id, parent }) => new Option(parent ? `${id} (adapter)` : id, id, false, id === chosen)));
  }
  model.hidden = !model.options.length;
  canSend = verdict === "verified" && chats.length > 0;
  const why = verdict === "verified" ? "This tenant has no chat model." : "The chat is off until the appliance is verified.";
  byId("no-messages").textContent = canSend ? "Each reply comes with a signed receipt, which is checked here and which you can save." : why;
  drawButtons();
  if (tenant && !storageKey) {
    storageKey = `anchorite conversation ${tenant} ${user}`;
    const kept = JSON.parse(localStorage.getItem(storageKey) ?? "null");
    keep.checked = kept?.version === 1;
    begin(keep.checked ? kept.messages : []);
  }
}

/** @param {() => void} answered */
export function startChat(answered) {
  const composer = typed("composer", HTMLFormElement);
  composer.onsubmit = (event) => {
    event.preventDefault();
    if (running) return running.abort();
    const content = draft.value.trim();
    draft.value = "";
    if (content) ask(content).then(answered);
  };
  draft.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!running) composer.requestSubmit();
  };
  composer.onkeydown = (event) => void (event.key === "Escape" && running?.abort());
  keep.onchange = store;
  byId("clear").onclick = () => {
    begin([]);
    store();
    draft.focus();
  };
}
