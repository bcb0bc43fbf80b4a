// The Vercel AI SDK, at its defaults, against OPENAI_BASE_URL, with OPENAI_API_KEY and MODEL.
// The model may be tiny, so these check the form of each answer and not its wisdom.

import assert from "node:assert/strict";
import { openai } from "@ai-sdk/openai";
import { Output, generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const greedy = { model: openai(process.env.MODEL), temperature: 0, maxOutputTokens: 64, maxRetries: 0 };
const prompt = "What is the capital of France?";

async function streaming() {
  let joined = "";
  for await (const piece of streamText({ ...greedy, prompt }).textStream) {
    joined += piece;
  }
  assert.match(joined, /Paris/);
}

async function toolCall() {
  const inputSchema = z.object({ port: z.enum(["Brest", "Cork"]) });
  const steps = await streamText({
    ...greedy,
    prompt: "How high is the tide at Brest?",
    tools: { tide: tool({ inputSchema, execute: () => "4 metres" }) },
    prepareStep: ({ stepNumber }) => (stepNumber ? {} : { toolChoice: { type: "tool", toolName: "tide" } }),
    stopWhen: stepCountIs(2),
  }).steps;
  assert.equal(steps[0].toolResults[0].output, "4 metres");
  assert.ok(steps[1].content.length);
}

async function structuredOutput() {
  const schema = z.object({ city: z.enum(["Paris", "Lyon"]), in_europe: z.boolean() });
  schema.parse((await generateText({ ...greedy, prompt, output: Output.object({ schema }) })).output);
}

// Here the SDK names the earlier reply by its id, unless it is told that nothing is stored.
async function secondTurn() {
  const first = await generateText({ ...greedy, prompt });
  const messages = [{ role: "user", content: prompt }, ...first.response.messages, { role: "user", content: "Why?" }];
  await assert.rejects(generateText({ ...greedy, messages }), /`store` is false/);
  assert.ok((await generateText({ ...greedy, messages, providerOptions: { openai: { store: false } } })).text);
}

for (const check of [streaming, toolCall, structuredOutput, secondTurn]) {
  await check();
  console.log(`ok: Vercel AI SDK: ${check.name}`);
}
