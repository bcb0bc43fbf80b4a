// Streams one reply, and has the proxy check its receipt.

import { call } from "./api.js";

/**
 * @typedef {object} Message
 * @property {"user" | "assistant"} role
 * @property {string} content
 * @property {string} [thinking]
 * @property {string[]} [facts] Its model, its speed and what was cached.
 */

/**
 * Fills in `reply`, and returns the body as it was signed.
 * @param {string} request
 * @param {Message} reply
 * @param {AbortSignal} signal
 * @param {() => void} grown
 */
export async function stream(request, reply, signal, grown) {
  const began = performance.now();
  const response = await call("v1/chat/completions", { body: request, headers: { "anchorite-receipt": "true" }, signal });
  const reader = /** @type {ReadableStream<BufferSource>} */ (response.body).pipeThrough(new TextDecoderStream()).getReader();
  let [unread, body, first, last] = ["", "", 0, 0];
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (unread + piece.value).split("\n");
    unread = lines.pop() ?? "";
    // Padding is most of a stream, and no part of what is signed.
    for (const line of lines.filter((line) => line.trimEnd() !== ":")) {
      body += `${line}\n`;
      if (line === "data: [DONE]") return body;
      if (!line.startsWith("data: ")) continue;
      const { error, choices, usage } = JSON.parse(line.slice("data: ".length));
      if (error) throw new Error(error.message);
      const { content, reasoning_content: thinking } = choices[0]?.delta ?? {};
      if (content || thinking) {
        last = performance.now();
        first ||= last;
        reply.content += content ?? "";
        reply.thinking = (reply.thinking ?? "") + (thinking ?? "");
      }
      if (choices[0]?.finish_reason === "length") reply.facts?.push("cut off at the limit");
      if (usage && last > first) reply.facts?.push(`${(((usage.completion_tokens - 1) * 1000) / (last - first)).toFixed(0)} tokens/s`);
      if (usage && first) reply.facts?.push(`began after ${((first - began) / 1000).toFixed(2)} s`);
      if (usage) reply.facts?.push(`${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens} prompt tokens cached`);
    }
    grown();
  }
  throw new Error("the reply was cut short");
}

/**
 * @param {string} request
 * @param {string} reply
 * @returns {Promise<{id: string, accepted: boolean, simulated: boolean, reasons: string[], record: string}>}
 */
export async function checkReceipt(request, reply) {
  return (await call("page/receipt", { body: JSON.stringify({ request, reply }) })).json();
}
