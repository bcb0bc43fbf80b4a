// Uses the installed tarball. `tests/e2e/packages.rs` runs it, and does what it prints.

import assert from "node:assert/strict";
import { once } from "node:events";
import { writeFileSync } from "node:fs";

import Anthropic from "@anthropic-ai/sdk";
import { AnchoriteError, Client, Refused, checkEvidence, checkReceipt } from "anchorite";
import OpenAI from "openai";

const facts = JSON.parse(process.argv[2]);
const { url, answers } = facts;
const own = { key: "0.key", policy: "policy.toml" };
const messages = [{ role: /** @type {const} */ ("user"), content: String(facts.prompt) }];
const greedy = { model: "tiny", messages, max_tokens: 12, temperature: 0 };
const endless = { model: "tiny", messages, max_tokens: 4000, n: 16, ignore_eos: true };

/** @param {string} what */
async function tell(what) {
  console.log(what);
  await once(process.stdin, "data");
}

/** @param {Client} client */
const openai = ({ fetch }, apiKey = "unused") => new OpenAI({ fetch, apiKey, maxRetries: 0 });
/** @param {Client} client */
const anthropic = ({ fetch }) => new Anthropic({ fetch, apiKey: "unused", maxRetries: 0 });
/** @param {Client} client */
const chat = async (client, model = "tiny") =>
  (await openai(client).chat.completions.create({ ...greedy, model })).choices[0].message.content;

async function carryOnAcrossARestart() {
  const [client, boots] = [new Client(url, { ...own, adapters: { legal: "legal" } }), new Set()];
  for (const restarts of [true, false]) {
    const models = ["tiny", "legal", "tiny", "legal"];
    assert.deepEqual(await Promise.all(models.map((it) => chat(client, it))), models.map((it) => answers[it]));
    let text = "";
    for await (const chunk of await openai(client).chat.completions.create({ ...greedy, stream: true })) {
      text += chunk.choices[0].delta.content ?? "";
    }
    assert.equal(text, answers.tiny);
    const [{ embedding }] = (await openai(client).embeddings.create({ model: "embedder", input: facts.prompt })).data;
    assert.deepEqual(Float32Array.from(embedding), Float32Array.from(facts.vector));
    assert.equal(await anthropic(client).messages.stream({ ...greedy, model: "legal" }).finalText(), answers.legal);
    await assert.rejects(chat(client, "absent"), OpenAI.NotFoundError);
    boots.add(JSON.stringify((await client.verify()).details.claims));
    if (restarts) await tell("restart");
  }
  assert.equal(boots.size, 2);
}

async function speakForUsers() {
  /** @param {OpenAI} client */
  const cached = async (client) => {
    const { usage } = await client.completions.create({ model: "tiny", prompt: "a long prompt ".repeat(20), max_tokens: 1 });
    return usage?.prompt_tokens_details?.cached_tokens;
  };
  const [root, member] = [new Client(url, own), new Client(url, { ...own, key: "ann.key" })];
  for (const user of [openai(root), openai(member), openai(root, facts.token)]) assert.equal(await cached(user), 0);
  assert.ok(await cached(openai(new Client(url, { ...own, user: "bob" }))));
}

async function cancel() {
  // At a frame a second, a stream outlasts the test.
  const { completions } = openai(new Client(url, { ...own, key: "1.key", clockMs: 1000 })).chat;
  for await (const chunk of await completions.create({ ...endless, stream: true })) {
    assert.ok(chunk.id);
    await tell("still open");
    break;
  }
  await tell("closed");
  await assert.rejects(completions.create(endless, { signal: AbortSignal.timeout(500) }), OpenAI.APIUserAbortError);
  await tell("closed");
}

async function checkOffline() {
  const client = new Client(url, own);
  assert.ok((await client.verify({ saveEvidence: "evidence" })).simulated);
  assert.ok(checkEvidence("evidence", { policy: "policy.toml", at: new Date() }).accepted);
  assert.ok(!checkEvidence("evidence", { policy: "other.toml" }).accepted);
  const body = JSON.stringify(greedy);
  const reply = await client.fetch("/v1/chat/completions", { method: "POST", body, headers: { "anchorite-receipt": "true" } });
  writeFileSync("reply", await reply.text());
  /** @param {string} request */
  const reasons = (request) => {
    writeFileSync("request", request);
    return checkReceipt("reply", { policy: "policy.toml", evidence: "evidence", request: "request" }).reasons;
  };
  assert.deepEqual([reasons(body), reasons(`${body}x`)], [[], ["the request is not the one that was signed"]]);
}

function nameEachMistake() {
  /** @type {[object, string][]} */
  const mistakes = [[{ key: "absent.key" }, "absent.key"], [{ polcy: "policy.toml" }, "polcy"], [{ clockMs: 1 }, "clock"]];
  for (const [mistake, cause] of mistakes) {
    const isNamed = (/** @type {unknown} */ error) => error instanceof AnchoriteError && error.message.includes(cause);
    assert.throws(() => new Client(url, { ...own, ...mistake }), isNamed);
  }
}

async function refuseAnotherImage() {
  const client = new Client(facts.stand_in, own);
  const attempts = [
    () => client.verify(),
    () => openai(client, facts.token).chat.completions.create(greedy),
    () => anthropic(client).messages.create(greedy),
  ];
  for (const attempt of attempts) {
    const refusal = await attempt().catch((error) => error.cause ?? error);
    assert.ok(refusal instanceof Refused);
    const seen = refusal.reasons.map((it) => [it.code, it.expected, it.seen]);
    assert.deepEqual(seen, [["Measurement", facts.trusted, facts.other]]);
  }
  await tell("heard nothing");
  // The control: with a policy that trusts that image.
  await openai(new Client(facts.stand_in, { ...own, policy: "other.toml" })).chat.completions.create(greedy).asResponse();
  await tell("heard all");
}

await carryOnAcrossARestart();
await speakForUsers();
await cancel();
await checkOffline();
nameEachMistake();
await refuseAnotherImage();
// Nothing else may keep the process alive.
process.stdin.destroy();
