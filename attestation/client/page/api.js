// Calls the proxy that served this page. The key goes in a header, and nowhere else.

const KEY = "anchorite key";

export class ApiError extends Error {
  /** @param {number} status @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const hasKey = () => sessionStorage.getItem(KEY) !== null;
export const forgetKey = () => sessionStorage.removeItem(KEY);
/** @param {string} key */
export const setKey = (key) => sessionStorage.setItem(KEY, key.trim());

/**
 * A POST if it has a body.
 * @param {string} path
 * @param {{body?: string, headers?: Record<string, string>, signal?: AbortSignal}} [options]
 */
export async function call(path, { body, headers, signal } = {}) {
  const key = sessionStorage.getItem(KEY) ?? "";
  if (!/^[ -~]+$/.test(key)) throw new ApiError(401, "that is not a key or a token");
  const method = body === undefined ? "GET" : "POST";
  const response = await fetch(path, { method, body, signal, headers: { ...headers, authorization: `Bearer ${key}` } });
  if (response.ok) return response;
  const refusal = await response.json().catch(() => null);
  throw new ApiError(response.status, refusal?.error?.message ?? `the proxy answered ${response.status}`);
}

/** As a sentence. @param {unknown} error */
export function describe(error) {
  const text = error instanceof TypeError ? "the connection to the proxy failed" : error instanceof Error ? error.message : String(error);
  return text.replace(/^./, (first) => first.toUpperCase()).replace(/\.?$/, ".");
}
