// A `fetch` that gives each request to the Rust client. `index.d.ts` describes it.

import { createRequire } from "node:module";

/** @import * as Types from "./index.d.ts" */

/** @typedef {{send(head: string, body: Buffer): Promise<string>, read(): Promise<Buffer>, cancel(): void}} Exchange */
/** @typedef {{verify(saveEvidence?: string): Promise<string>, exchange(): Exchange}} Session */
/** @type {{Session: new (settings: string) => Session} & Record<"checkEvidence" | "checkReceipt", (json: string) => string>} */
const native = createRequire(import.meta.url)("./anchorite.node");

export class AnchoriteError extends Error {
  name = this.constructor.name;
}

export class Unreachable extends AnchoriteError {}

export class Refused extends AnchoriteError {
  /** @param {string} message @param {Types.Reason[]} reasons */
  constructor(message, reasons) {
    super(message);
    this.reasons = reasons;
  }
}

/** @param {unknown} error @returns {never} */
function raise(error) {
  if (!(error instanceof Error && error.message.startsWith("{"))) throw error;
  const { kind, message, reasons } = JSON.parse(error.message);
  throw kind === "refused" ? new Refused(message, reasons) : new (kind === "unreachable" ? Unreachable : AnchoriteError)(message);
}

/** @template T @param {() => T} work */
function translated(work) {
  try {
    return work();
  } catch (error) {
    raise(error);
  }
}

/** @param {string} json @returns {Types.Verdict} */
function toVerdict(json) {
  const details = JSON.parse(json);
  return { accepted: details.accepted, reasons: details.reasons, simulated: details.simulated ?? details.platform === "simulated", details };
}

/** @implements {Types.Client} */
export class Client {
  #session;

  /** @param {string} url @param {Types.Settings} settings */
  constructor(url, settings) {
    this.#session = translated(() => new native.Session(JSON.stringify({ ...settings, url })));
  }

  /** @type {Types.Client["verify"]} */
  async verify({ saveEvidence } = {}) {
    return toVerdict(await this.#session.verify(saveEvidence).catch(raise));
  }

  /** @type {Types.Client["fetch"]} */
  fetch = async (input, init) => {
    const request = new Request(typeof input === "string" ? new URL(input, "https://anchorite.invalid") : input, init);
    // A `Request`'s own signal stops following this one once that `Request` is collected.
    const signal = init?.signal ?? request.signal;
    const body = Buffer.from(await request.arrayBuffer());
    signal.throwIfAborted();
    const exchange = this.#session.exchange();
    const close = () => {
      signal.removeEventListener("abort", close);
      exchange.cancel();
    };
    /** @param {unknown} error */
    const fail = (error) => {
      close();
      signal.throwIfAborted();
      return raise(error);
    };
    signal.addEventListener("abort", close);
    const head = { method: request.method, path: new URL(request.url).pathname, headers: Object.fromEntries(request.headers) };
    const { status, headers } = JSON.parse(await exchange.send(JSON.stringify(head), body).catch(fail));
    const stream = new ReadableStream({
      async pull(controller) {
        const piece = await exchange.read().catch(fail);
        if (piece.length) return controller.enqueue(piece);
        close();
        controller.close();
      },
      cancel: close,
    });
    return new Response(stream, { status, headers });
  };
}

/** @type {typeof Types.checkEvidence} */
export const checkEvidence = (path, options) => toVerdict(translated(() => native.checkEvidence(JSON.stringify({ ...options, path }))));

/** @type {typeof Types.checkReceipt} */
export const checkReceipt = (path, options) => toVerdict(translated(() => native.checkReceipt(JSON.stringify({ ...options, path }))));
