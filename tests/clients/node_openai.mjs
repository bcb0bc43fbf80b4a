// The official Node package against OPENAI_BASE_URL, with OPENAI_API_KEY and MODEL.
// The model may be tiny, so these check the form of each answer and not its wisdom.

import assert from "node:assert/strict";
import OpenAI from "openai";
import { zodFunction, zodResponseFormat } from "openai/helpers/zod";
import { z } from "zod";

const { completions } = new OpenAI({ maxRetries: 0, timeout: 120_000 }).chat;
const greedy = { model: process.env.MODEL, temperature: 0, max_completion_tokens: 64 };
const question = [{ role: "user", content: "What is the capital of France?" }];

async function chatAndStreaming() {
  const whole = await completions.create({ ...greedy, messages: question });
  assert.match(whole.choices[0].message.content, /Paris/);
  let joined = "";
  for await (const chunk of await completions.create({ ...greedy, messages: question, stream: true })) {
    joined += chunk.choices[0].delta.content ?? "";
  }
  assert.equal(joined, whole.choices[0].message.content);
}

async function toolCall() {
  const parameters = z.object({ port: z.enum(["Brest", "Cork"]) });
  const tools = [zodFunction({ name: "tide", parameters })];
  const messages = [{ role: "user", content: "How high is the tide at Brest?" }];
  const request = { ...greedy, messages, tools, tool_choice: "required", parallel_tool_calls: false };
  const [choice] = (await completions.stream(request).finalChatCompletion()).choices;
  assert.equal(choice.finish_reason, "tool_calls");
  const [call] = choice.message.tool_calls;
  parameters.parse(call.function.parsed_arguments);
  messages.push(choice.message, { role: "tool", tool_call_id: call.id, content: "4 metres" });
  const { message } = (await completions.create({ ...greedy, messages, tools })).choices[0];
  assert.ok(message.content || message.tool_calls);
}

async function structuredOutput() {
  const capital = z.object({ city: z.string(), in_europe: z.boolean() });
  const response_format = zodResponseFormat(capital, "capital");
  const reply = await completions.parse({ ...greedy, messages: question, response_format });
  capital.parse(reply.choices[0].message.parsed);
}

for (const check of [chatAndStreaming, toolCall, structuredOutput]) {
  await check();
  console.log(`ok: Node openai: ${check.name}`);
}
