/** Each setting is a flag of `anchorite proxy`. */
export interface Settings {
  /** The tenant's key file, or a credential. */
  key: string;
  policy: string;
  user?: string;
  hostStorage?: boolean;
  clockMs?: number;
  /** Each one's folder, by its name. */
  adapters?: Record<string, string>;
  adapterBases?: Record<string, string>;
}

export interface Verdict {
  accepted: boolean;
  reasons: string[];
  /** No hardware stands behind it, so it proves nothing. */
  simulated: boolean;
  /** All that the command prints with `--json`. */
  details: Record<string, unknown>;
}

/** One check that an appliance failed. */
export interface Reason {
  code: string;
  title: string;
  expected: string;
  seen: string;
  advice: string;
}

/** A file, a setting or a request cannot be used. */
export class AnchoriteError extends Error {}

/** The connection failed. */
export class Unreachable extends AnchoriteError {}

/** The appliance failed the policy, and was sent no key, token or prompt. An SDK gives it as its error's `cause`. */
export class Refused extends AnchoriteError {
  constructor(message: string, reasons: Reason[]);
  readonly reasons: Reason[];
}

export class Client {
  /** Reads the files, and connects to nothing yet. */
  constructor(url: string, settings: Settings);
  /** Sends every request to the appliance, whatever host its URL names, and only once that has met the policy. */
  readonly fetch: (input: string | URL | Request, init?: RequestInit) => Promise<Response>;
  /** Rejects with `Refused` now, and not at the first request. */
  verify(options?: { saveEvidence?: string }): Promise<Verdict>;
}

/** As `anchorite evidence check`. */
export function checkEvidence(folder: string, options?: { policy?: string; at?: Date }): Verdict;

/** As `anchorite receipt check`: a kept receipt, a folder of them, or with `evidence` a reply. */
export function checkReceipt(
  path: string,
  options: { policy: string; request?: string; reply?: string; evidence?: string; at?: Date },
): Verdict;
