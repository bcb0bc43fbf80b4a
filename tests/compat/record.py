"""Takes an appliance and a client through a tenant's day, and keeps every file that they write.

    record.py APPLIANCE_PROGRAM CLIENT_PROGRAM FOLDER

With one release as both, that records its vectors. With two, it shows that they work together.
"""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

MODEL = Path(__file__).resolve().parent / "model"
# Each boot's name, and the config lines that set it apart.
BOOTS = {
    "snp": 'platform = "simulated"\nprecision = "bf16"\nrelease = "release.toml"',
    "tdx": 'platform = "simulated-tdx"\nprecision = "q8"',
    "gpu": 'platform = "simulated"\nprecision = "q4"\nattest_gpu = true',
}
CONFIG = """\
version = 1
{boot}
model = "../model"
model_name = "tiny"
listen = "127.0.0.1:0"
monitor = "127.0.0.1:{monitor}"
simulator = "{name}.simulator.key"
domain = "llm.example.com"
log = "text"
threads = 2
max_engines = 4
store.folder = "blocks"
timers.cell_idle = "20s"
timers.usage = "1s"

[quota]
tokens_per_minute = 1000000
kv_memory = "64MiB"

[[tenant]]
name = "acme"
public_key = "{public_key}"
isolation = "process"
wipe_delay = "5s"
traffic_shaping = "fixed-size"
quota.weight = 2
"""
REQUEST = {
    "model": "tiny",
    "messages": [{"role": "user", "content": "What was stored must open whole. " * 4}],
    "temperature": 0,
    "max_tokens": 150,
    "ignore_eos": True,
}


def run(*command: str) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


@contextmanager
def serving(*command: str) -> Iterator[dict[str, Any]]:
    with subprocess.Popen([*command, "--json"], stdout=subprocess.PIPE) as process:
        assert process.stdout
        try:
            yield json.loads(process.stdout.readline())
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0, command


def fetch(request: urllib.request.Request | str) -> bytes:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request, timeout=120) as response:
        reply: bytes = response.read()
    return reply


def chat(proxy: dict[str, Any], stream: bool) -> bytes:
    body = json.dumps(REQUEST | {"stream": stream}).encode()
    headers = {"Authorization": f"Bearer {proxy['api_key']}"}
    return fetch(urllib.request.Request(proxy["base_url"] + "/chat/completions", body, headers))


def accept_old_firmware(policy: Path) -> None:
    """The release simulates firmware that a version 2 policy refuses unless it is told not to."""
    text = policy.read_text().replace("# require_alias_check = true", "require_alias_check = false")
    floor = "min_tcb.genoa = { snp = 28, microcode = 88 }"
    if "version = 2" in text:
        policy.write_text(re.sub("# min_tcb.genoa = .*", floor, text))


def use(client: str, name: str, ready: dict[str, Any]) -> None:
    """What a tenant does with one boot."""
    trust = ["policy", "init", "--simulated-root", ready["simulated_root"]]
    trust += ["--model-digest", ready["model_digest"]]
    policy = f"{name}.policy.toml"
    if name == "snp":
        run(client, *trust, "--measurement", ready["measurement"], "--out", "init.policy.toml")
        publisher = Path("publisher.txt").read_text().split()[1]
        trust += ["--publisher", publisher, "--min-release", "7"]
        run(client, *trust, "--out", "publisher.policy.toml")
        for made in "init", "publisher":
            accept_old_firmware(Path(f"{made}.policy.toml"))
            target = [ready["endpoint"], "--key", "tenant.key", "--policy", f"{made}.policy.toml"]
            run(client, "verify", *target)

    target = [ready["endpoint"], "--key", "tenant.key", "--policy", policy]
    verdict = run(client, "verify", *target, "--json", "--save-evidence", f"{name}.evidence")
    Path(f"{name}.verdict.json").write_text(verdict)
    keep = ["--host-storage", "--receipts", f"{name}.receipts", "--keep-texts"]
    with serving(client, "proxy", *target, "--listen", "127.0.0.1:0", *keep) as proxy:
        whole = json.loads(chat(proxy, stream=False))
        assert whole["usage"]["completion_tokens"] == REQUEST["max_tokens"], whole
        Path(f"{name}.reply.txt").write_bytes(whole["choices"][0]["message"]["content"].encode())
        assert b"data: [DONE]" in chat(proxy, stream=True)
        run(client, "key", "status", *target)


def record(appliance: str, client: str) -> None:
    made = run(client, "keygen", "--out", "tenant.key")
    Path("tenant.txt").write_text(made)
    Path("token.txt").write_text(run(client, "token", "--key", "tenant.key", "--ttl", "36500d"))
    Path("request.json").write_text(json.dumps(REQUEST) + "\n")
    Path("publisher.txt").write_text(run(appliance, "image", "keygen", "--out", "publisher.key"))

    for name, boot in BOOTS.items():
        with socket.create_server(("127.0.0.1", 0)) as free:
            monitor = free.getsockname()[1]
        config = CONFIG.format(name=name, boot=boot, monitor=monitor, public_key=made.split()[2])
        serve = [appliance, "serve", "--config", f"{name}.toml"]
        if "release" in boot:
            # Only a boot tells the measurement that its release must list.
            Path(f"{name}.toml").write_text(re.sub("release = .*\n", "", config))
            with serving(*serve) as ready:
                sign = ["image", "sign", "--key", "publisher.key", "--release", "7"]
                sign += ["--expires", "2126-01-01", "--measurement", ready["measurement"]]
                run(appliance, *sign, "--out", "release.toml")
        Path(f"{name}.toml").write_text(config)
        with serving(*serve, "--write-policy", f"{name}.policy.toml") as ready:
            use(client, name, ready)
            status = run(appliance, "status", "--config", f"{name}.toml", "--json")
            Path(f"{name}.status.json").write_text(status)
            Path(f"{name}.metrics.txt").write_bytes(fetch(f"http://127.0.0.1:{monitor}/metrics"))
        # Whoever starts this config later may find that port taken.
        Path(f"{name}.toml").write_text(config.replace(f":{monitor}", ":0"))
        Path("usage.jsonl").rename(f"{name}.usage.jsonl")
        check = ["usage", "check", f"{name}.usage.jsonl", "--policy", f"{name}.policy.toml"]
        Path(f"{name}.bill.json").write_text(run(client, *check, "--closed", "--json"))
        precision = re.findall('precision = "(.*)"', boot)[0]
        digest = run(client, "digest", "../model", "--precision", precision)
        assert digest.strip() == ready["model_digest"]
        Path(f"{precision}.digest.txt").write_text(digest)
    Path("recorded-at.txt").write_text(time.strftime("%Y-%m-%dT%H:%M:%SZ\n", time.gmtime()))


if __name__ == "__main__":
    appliance, client, folder = (Path(argument).resolve() for argument in sys.argv[1:])
    folder.mkdir(parents=True)
    if not (folder.parent / "model").exists():
        shutil.copytree(MODEL, folder.parent / "model")
    os.chdir(folder)
    record(str(appliance), str(client))
