// Draws the key's lease, the cache and the usage.

import { byId, counted, make } from "./dom.js";

/** @import {State} from "./state.js" */

/** @param {string} id @param {string} fact @param {string} meaning */
const say = (id, fact, meaning) => byId(id).replaceChildren(make("p", fact), make("p.faint", meaning));

/** @param {State} state */
export function drawAccount({ verdict, key, usage }) {
  byId("account").hidden = verdict !== "verified";
  if (!key) {
    say("lease", "Not held here", "The tenant’s gateway or root lends the key that seals the cache.");
    say("cache", "Yours alone", "No other user shares it.");
  } else {
    const minutes = counted(Math.ceil((key.expires_in_seconds ?? 0) / 60), "minute");
    if (key.leased) say("lease", `Lent for ${minutes}`, "Use renews the loan, and so does this page. When it ends, the cell wipes the key.");
    else say("lease", "Not lent", "The cell uses a key of its own, so the cache ends with it.");
    const place = key.host_storage ? "It may be stored on the host, sealed under your key." : "It is sealed under your key, and never leaves the appliance.";
    const { sealed = 0, restored = 0, rejected = 0 } = key.blocks ?? {};
    const counts = `${counted(sealed, "block")} sealed, ${restored.toLocaleString()} restored${rejected ? `, ${rejected} damaged` : ""}`;
    say("cache", key.blocks ? counts : "Yours alone", place);
  }

  /** @param {string} tag @param {string[]} cells */
  const row = (tag, cells) => make("tr", ...cells.map((cell) => make(tag, cell)));
  const rows = (usage ?? []).map(({ user, model, totals }) => {
    const counts = [totals.requests, totals.prompt_tokens, totals.cached_tokens, totals.completion_tokens];
    return row("td", [user ?? "(others)", model, ...counts.map((count) => count.toLocaleString())]);
  });
  const table = make("table", row("th", ["User", "Model", "Requests", "Tokens in", "Cached", "Tokens out"]), ...rows);
  byId("usage").replaceChildren(rows.length ? table : make("p.faint", usage ? "Nothing since the appliance started." : "The appliance does not say."));
}
