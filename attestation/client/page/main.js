// Signs in, and keeps the page in step with what the proxy finds.

import { drawAccount } from "./account.js";
import { ApiError, call, describe, forgetKey, hasKey, setKey } from "./api.js";
import { closeChat, drawChat, startChat } from "./chat.js";
import { byId, typed } from "./dom.js";
import { drawProof } from "./proof.js";

/** @import {State} from "./state.js" */

const REFRESH_MS = 15_000;

const [keyField, recheck] = [typed("key", HTMLInputElement), byId("recheck")];
/** Counts the checks that have begun, so that a late answer cannot replace a newer one. */
let checks = 0;

/** @param {boolean} signedIn */
function showSignedIn(signedIn) {
  byId("sign-in").hidden = signedIn;
  byId("main").hidden = byId("sign-out").hidden = byId("who").hidden = !signedIn;
}

/** @param {string} why */
function signOut(why) {
  checks++;
  forgetKey();
  closeChat();
  showSignedIn(false);
  byId("sign-in-error").textContent = why;
  keyField.focus();
}

async function refresh() {
  if (!hasKey()) return;
  const own = ++checks;
  recheck.textContent = "Checking…";
  /** @type {State} */
  let state;
  try {
    state = await (await call("page/state")).json();
  } catch (error) {
    if (error instanceof ApiError && [401, 403].includes(error.status) && own === checks) return signOut(describe(error));
    state = { verdict: "unreachable", message: describe(error) };
  }
  if (own !== checks) return;
  recheck.textContent = "Check again";
  if (state.tenant) byId("who").textContent = `${state.user} · tenant ${state.tenant.slice(0, 8)}…`;
  [drawProof, drawChat, drawAccount].forEach((draw) => draw(state));
  showSignedIn(true);
}

/** A link brings the key in its fragment, which a browser sends to no server. */
function start() {
  const key = new URLSearchParams(location.hash.slice(1)).get("key");
  if (key) {
    history.replaceState(null, "", location.pathname);
    closeChat();
    setKey(key);
  }
  if (hasKey()) refresh();
  else signOut("");
}

byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  setKey(keyField.value);
  keyField.value = "";
  refresh();
};
byId("sign-out").onclick = () => signOut("");
recheck.onclick = refresh;
// Each check renews the key's lease, so a page that nobody sees makes none.
const refreshIfSeen = () => void (document.hidden || refresh());
setInterval(refreshIfSeen, REFRESH_MS);
document.onvisibilitychange = refreshIfSeen;
window.onhashchange = start;
startChat(refresh);
start();
