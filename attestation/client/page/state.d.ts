// What `GET /page/state` answers. `src/proxy/page.rs` writes it.

export interface Check {
  result: "passed" | "unchecked" | "refused";
  stage: "root" | "chip" | "gpu" | "image" | "models" | "cell";
  text: string;
  title?: string;
  expected?: string;
  seen?: string;
  advice?: string;
}

export interface Claims {
  model: { name: string };
  models?: { name: string }[];
  isolation: string;
  wipe_delay_ms: number;
  device: string;
  gpu: object | null;
}

export interface Appraisal {
  platform: string | null;
  checks: Check[];
  warnings: { code: string; text: string }[];
  claims?: Claims;
}

export interface Usage {
  user: string | null;
  model: string;
  totals: Record<"requests" | "prompt_tokens" | "cached_tokens" | "completion_tokens", number>;
}

export interface State {
  verdict: "verified" | "refused" | "unreachable";
  message?: string;
  endpoint?: string;
  tenant?: string;
  user?: string;
  appraisal?: Appraisal;
  models?: { id: string; kind: string; parent?: string }[];
  key?: {
    leased: boolean;
    expires_in_seconds: number | null;
    host_storage: boolean;
    blocks?: Record<"sealed" | "restored" | "rejected", number>;
  } | null;
  usage?: Usage[] | null;
}
