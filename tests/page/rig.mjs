// The programs and the browser that the page's tests use. `tests/run page` sets the variables.

import { spawn } from "node:child_process";
import { once } from "node:events";
import { connect, createServer } from "node:net";
import { createInterface } from "node:readline";

import { chromium } from "playwright-core";

export const { ANCHORITE, SCRATCH, SMALL, SCREENSHOTS } = process.env;

/** Starts a command, and gives what it prints when it is ready. */
export async function start(...command) {
  const child = spawn(ANCHORITE, [...command, "--json"], { cwd: SCRATCH, stdio: ["ignore", "pipe", "pipe"] });
  const [log, ended] = [[], once(child, "exit")];
  child.stderr.on("data", (text) => log.push(text));
  process.on("exit", () => child.kill());
  const failed = ended.then(() => Promise.reject(new Error(`${command[0]} ended: ${log.join("")}`)));
  const [line] = await Promise.race([once(createInterface(child.stdout), "line"), failed]);
  return { ...JSON.parse(line), log, stop: () => (child.kill(), ended) };
}

/** An address that stays, while the demo behind it takes another port each time it starts. */
export async function relay(endpoint) {
  const server = createServer((near) => {
    const far = connect(Number(endpoint().split(":").pop()), "127.0.0.1");
    for (const [from, to] of [[near, far], [far, near]]) from.on("error", () => to.destroy()).pipe(to);
  });
  await once(server.listen(0, "127.0.0.1").unref(), "listening");
  return `127.0.0.1:${server.address().port}`;
}

export function launch() {
  const env = { ...process.env, LD_LIBRARY_PATH: process.env.CHROMIUM_LIBRARIES };
  // No name resolves, so the browser reaches nothing but these tests' own servers.
  const args = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"];
  return chromium.launch({ executablePath: process.env.CHROMIUM, env, args });
}
