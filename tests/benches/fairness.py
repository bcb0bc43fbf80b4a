"""How long a short request waits behind another user's heavy one, in the same tenant.

Needs `cargo build --release`.
"""

import argparse
import http.client
import json
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from harness import PROGRAM, SMALL_MODEL, Tenant, random_prompt, ratios, serving, summary

HEAVY = {"a 7,000-token prompt": (7000, 1, 1), "n = 128": (32, 128, 300)}
PROBES = 5
# Longer than this, a probe has plainly waited for the heavy request to end.
HOPELESS_SECONDS = 10


@contextmanager
def two_users(folder: Path, model: str) -> Iterator[list[Tenant]]:
    key, config, policy = (folder / name for name in ("key", "config.toml", "policy.toml"))
    public = subprocess.check_output([PROGRAM, "keygen", "--out", key], text=True).split()[2]
    config.write_text(
        f"platform = 'simulated'\nlisten = 'localhost:0'\nprecision = 'q8'\nmodel = '{model}'\n"
        f"[[tenant]]\nname = 'one'\npublic_key = '{public}'\n"
    )
    with ExitStack() as stack:
        serve: list[str | Path] = ["serve", "--config", config, "--write-policy", policy]
        _, ready = stack.enter_context(serving(*serve))
        proxy = ["proxy", ready["endpoint"], "--key", key, "--policy", policy]
        proxy += ["--listen", "localhost:0", "--user"]
        proxies = [stack.enter_context(serving(*proxy, user))[1] for user in ("ann", "bob")]
        yield [Tenant(up["base_url"], up["api_key"], up["model"]) for up in proxies]


@contextmanager
def running(user: Tenant, prompt: int, choices: int, max_tokens: int) -> Iterator[None]:
    """Leaving cancels the request."""
    body: dict[str, Any] = {"model": user.model, "prompt": random_prompt(prompt), "n": choices}
    body |= {"max_tokens": max_tokens, "ignore_eos": True}
    connection = http.client.HTTPConnection(urlsplit(user.base_url).netloc)
    headers = {"Authorization": f"Bearer {user.api_key}"}
    connection.request("POST", "/v1/completions", json.dumps(body), headers)
    yield
    connection.close()


def probe(user: Tenant, pause: float) -> list[float]:
    """Milliseconds to the first token of each of a few new prompts."""
    times: list[float] = []
    while len(times) < PROBES and max(times, default=0) < HOPELESS_SECONDS * 1000:
        time.sleep(pause * random.uniform(0.8, 1.2))
        times.append(user.complete(random_prompt(32), 1)[0] * 1000)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--pause", type=float, default=2, help="seconds between probes")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, two_users(Path(folder), options.model) as users:
        ann, bob = users
        for name, heavy in HEAVY.items():
            quiet, middle, worst = [], [], []
            for _ in range(options.rounds):
                # The engine is warm, which makes the quiet time as short as it can be.
                probe(ann, 0)
                quiet.append(statistics.median(probe(ann, 0.05)))
                with running(bob, *heavy):
                    times = probe(ann, options.pause)
                middle.append(statistics.median(times))
                worst.append(max(times))
            print(f"behind {name}: {summary(middle, 0)} ms, quiet {summary(quiet, 0)} ms")
            print(f"  times the quiet time: {summary(ratios(middle, quiet))}", end="")
            print(f"; each round's slowest: {summary(ratios(worst, quiet))}")


if __name__ == "__main__":
    main()
