// The page in Chromium, against the demo.

import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { once } from "node:events";
import { copyFileSync } from "node:fs";
import { createServer } from "node:http";
import { after, afterEach, test } from "node:test";

import axe from "axe-core";

import { ANCHORITE, SCRATCH, SCREENSHOTS, SMALL, launch, relay, start } from "./rig.mjs";

const startDemo = (precision) => start("demo", "--model", SMALL, "--precision", precision, "--dir", "demo", "--tenants", "1");
let demo = await startDemo("q8");
const [tenant] = demo.tenants;
const browser = await launch();
afterEach(() => Promise.all(browser.contexts().map((context) => context.close())));
after(() => Promise.all([browser.close(), demo.stop()]));

async function open(link, options = {}) {
  const page = await browser.newPage({ viewport: { width: 1200, height: 860 }, ...options });
  page.setDefaultTimeout(60_000);
  page.requests = [];
  page.on("request", (request) => page.requests.push(request.url()));
  page.on("pageerror", assert.ifError);
  await page.goto(link);
  return page;
}

/** In light and dark, wide and narrow: it breaks no rule of accessibility, and fits its width. */
async function inspect(page, state) {
  await page.evaluate(axe.source);
  for (const [colorScheme, width] of [["dark", 360], ["light", 360], ["dark", 1200], ["light", 1200]]) {
    await page.emulateMedia({ colorScheme });
    await page.setViewportSize({ width, height: 860 });
    if (SCREENSHOTS) await page.screenshot({ path: `${SCREENSHOTS}/${state}-${colorScheme}-${width}.png`, fullPage: true });
    const { violations } = await page.evaluate("axe.run({ runOnly: ['wcag2a', 'wcag2aa', 'wcag21a', 'wcag21aa'] })");
    assert.deepEqual(violations.map((it) => `${it.id}: ${it.nodes[0].html}`), [], `${state}, ${colorScheme}`);
    assert.ok((await page.evaluate("document.documentElement.scrollWidth")) <= width, `${state} is too wide`);
  }
}

/** Adds fields to each request that the page sends to the model. */
const amend = (page, fields) =>
  page.route("**/v1/chat/completions", (route) => route.continue({ postData: { ...route.request().postDataJSON(), ...fields } }));

async function ask(page, text) {
  await page.getByLabel("Message").fill(text);
  await page.keyboard.press("Enter");
}

const verdict = (page, name) => page.getByRole("heading", { level: 1, name }).waitFor();
const stored = (page) => page.evaluate("JSON.stringify({ ...localStorage })");

test("the verdict shows, with each step to open by keyboard, and the key is in no address", async () => {
  const page = await open(tenant.page);
  await verdict(page, "Simulated: nothing here is private");
  assert.ok(await page.locator("#simulated").isVisible());
  const steps = await page.locator("#chain summary strong").allTextContents();
  assert.deepEqual(steps, ["The chip’s maker", "The chip", "The software", "The models", "Your cell"]);
  assert.match(await page.locator("#exposed").innerText(), /The operator can read everything/);
  assert.match(await page.locator("#lease").innerText(), /Lent for/);
  await inspect(page, "simulated");
  for (const key of [...Array(6).fill("Tab"), "Enter"]) await page.keyboard.press(key);
  assert.match(await page.locator("#step-models").innerText(), /Passed: model digest: [0-9a-f]{64}/);
  const root = new URL("/", tenant.page).href;
  assert.ok([page.url(), ...page.requests].every((url) => url.startsWith(root) && !url.includes(tenant.api_key)));
});

test("without the key it shows nothing of the tenant", async () => {
  const page = await open(new URL("/", tenant.page).href);
  const signIn = async (key) => (await page.locator("#key").fill(key), page.keyboard.press("Enter"));
  await signIn("a guess");
  await page.getByText("This is not the proxy's API key.").waitFor();
  assert.ok(!(await page.content()).includes(tenant.id.slice(0, 8)));
  await inspect(page, "sign-in");
  await signIn(tenant.api_key);
  await page.locator("#who", { hasText: tenant.id.slice(0, 8) }).waitFor();
  assert.ok(!demo.log.join("").includes(tenant.api_key));
});

test("a saved receipt passes `receipt check`, and a conversation is kept only if asked", async () => {
  const page = await open(tenant.page);
  await ask(page, "In one sentence: what is the capital of France?");
  await page.getByText("Receipt checked").waitFor();
  assert.match(await page.locator(".reply").innerText(), /tokens\/s.*\d+ of \d+ prompt tokens cached/s);
  for (const what of ["receipt", "request", "reply"]) {
    const [download] = await Promise.all([page.waitForEvent("download"), page.getByText(`Save ${what}`).click()]);
    await download.saveAs(`${SCRATCH}/${what}`);
  }
  const check = (request) =>
    spawnSync(ANCHORITE, ["receipt", "check", "receipt", "--policy", demo.policy, "--request", request, "--reply", "reply"], { cwd: SCRATCH });
  assert.deepEqual([check("request").status, check("reply").status], [0, 1]);
  await page.locator("#usage td", { hasText: "default" }).waitFor();
  await inspect(page, "chat");

  assert.equal(await stored(page), "{}");
  await page.getByLabel("Keep this conversation").check();
  await page.reload();
  await page.locator(".user", { hasText: "France" }).waitFor();
  await page.getByLabel("Keep this conversation").uncheck();
  assert.equal(await stored(page), "{}");
});

test("a chat streams, and can be stopped", async () => {
  const page = await open(tenant.page);
  await amend(page, { ignore_eos: true, max_tokens: 8000 });
  await ask(page, "Tell a long story.");
  for (const length of [20, 200]) await page.locator(".answer", { hasText: new RegExp(`.{${length}}`, "s") }).waitFor();
  await Promise.all([page.waitForEvent("requestfailed"), page.getByRole("button", { name: "Stop" }).click()]);
  await page.getByText("stopped, so it has no receipt").waitFor();
  assert.ok(await page.getByRole("button", { name: "Send" }).isEnabled());
});

test("a reply that holds HTML, a script and an image link causes no request", async () => {
  const heard = [];
  const server = createServer((request, response) => (heard.push(request.url), response.setHeader("access-control-allow-origin", "*").end()));
  await once(server.listen(0, "127.0.0.1").unref(), "listening");
  const trap = `http://127.0.0.1:${server.address().port}`;
  const hostile = `<img src=${trap}/a onerror=fetch('${trap}/b')> <script src=${trap}/c></script> ![d](${trap}/d) [e](${trap}/e)`;
  const insert = (page) => page.evaluate(`document.body.insertAdjacentHTML("beforeend", ${JSON.stringify(hostile)})`);

  // The page's own code must hold even without the content security policy.
  for (const bypassCSP of [false, true]) {
    const page = await open(tenant.page, { bypassCSP });
    await amend(page, { response_format: { type: "json_schema", json_schema: { name: "text", schema: { const: hostile } } } });
    await ask(page, hostile);
    // The request was changed on its way, which the receipt shows.
    await page.getByText("No good receipt: The request is not the one that was signed.").waitFor();
    assert.ok((await page.locator(".answer").innerText()).includes(`<script src=${trap}/c></script> [image: d] ${trap}/d`));
    assert.equal(await page.locator("#messages :is(img, script, a)").count(), 0);
    if (!bypassCSP) await assert.rejects(insert(page), /TrustedHTML/);
    if (!bypassCSP) await inspect(page, "hostile");
    assert.deepEqual([heard, page.requests.filter((url) => url.startsWith(trap))], [[], []]);
    // The control: as markup, the same text is heard.
    if (bypassCSP) await Promise.all([page.waitForResponse(`${trap}/b`), insert(page)]);
  }
  assert.ok(heard.includes("/a") && heard.includes("/b"));
});

test("with a stand-in for hardware and a thinking model, the verdict is plain and the thinking is folded", async () => {
  const page = await open("about:blank");
  const json = await (await fetch(new URL("page/state", tenant.page), { headers: { "x-api-key": tenant.api_key } })).json();
  Object.assign(json.appraisal, { platform: "sev-snp", warnings: [] });
  await page.route("**/page/state", (route) => route.fulfill({ json }));
  const content = "## Terms\n1. **Pay** in three parts\n2. Keep the `patents`\n\n| Part | Due |\n| - | - |\n| First | May |";
  const events = [{ reasoning_content: "Let me see." }, { content }].map((delta) => JSON.stringify({ choices: [{ delta }] }));
  await page.route("**/v1/chat/completions", (route) => route.fulfill({ body: [...events, "[DONE]"].map((it) => `data: ${it}\n\n`).join("") }));
  await page.goto(tenant.page);
  await verdict(page, "Verified: this appliance is confidential");
  await ask(page, "Sum up the contract.");
  await page.getByText("No good receipt").waitFor();
  assert.ok((await page.getByRole("cell", { name: "May" }).isVisible()) && !(await page.getByText("Let me see.").isVisible()));
  await page.getByText("Thinking").click();
  await page.getByText("Let me see.").waitFor();
  await inspect(page, "verified");
});

test("a changed model turns the page to refused", async () => {
  copyFileSync(`${SCRATCH}/demo/policy.toml`, `${SCRATCH}/policy.toml`);
  const address = await relay(() => demo.endpoint);
  const proxy = await start("proxy", address, "--key", tenant.key_file, "--policy", "policy.toml", "--listen", "127.0.0.1:0");
  try {
    const page = await open(`${proxy.page}#key=${proxy.api_key}`);
    await verdict(page, "Simulated");
    await demo.stop();
    await page.locator("#recheck").click();
    await verdict(page, "No answer");
    await inspect(page, "unreachable");
    // The digest covers the precision.
    demo = await startDemo("q4");
    await verdict(page, "Refused");
    assert.match(await page.locator("#verdict").innerText(), /Untrusted model digest\. Add it to the policy/);
    assert.match(await page.locator("#step-models").innerText(), /Expected\s+[0-9a-f]{64}\s+Seen\s+[0-9a-f]{64}/);
    assert.ok(await page.getByLabel("Message").isDisabled());
    await inspect(page, "refused");
  } finally {
    await proxy.stop();
  }
});
