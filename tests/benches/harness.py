"""What the benchmarks share: a running appliance, requests to it, and summaries of rounds."""

import http.client
import json
import os
import random
import signal
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = os.environ.get("ANCHORITE", str(ROOT / "target/release/anchorite"))
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass
class Tenant:
    base_url: str
    api_key: str
    model: str

    def target(self) -> list[str]:
        return ["--target", f"{self.base_url},{self.api_key}"]

    def complete(self, prompt: list[int], max_tokens: int) -> tuple[float, str, dict[str, Any]]:
        """Returns the seconds to the first token, the text, and the usage."""
        body = {"model": self.model, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
        body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        connection = http.client.HTTPConnection(urlsplit(self.base_url).netloc, timeout=600)
        started = time.perf_counter()
        headers = {"Authorization": f"Bearer {self.api_key}"}
        connection.request("POST", "/v1/completions", json.dumps(body), headers)
        response = connection.getresponse()
        if response.status != 200:
            raise RuntimeError(f"{response.status}: {response.read()!r}")
        first, text, usage = None, "", None
        for line in response:
            if line.startswith(b"data: {"):
                chunk = json.loads(line[6:])
                first = first or time.perf_counter() - started
                text += "".join(choice["text"] for choice in chunk["choices"])
                usage = chunk.get("usage")
        connection.close()
        if first is None or usage is None:
            raise RuntimeError("the stream ended early")
        return first, text, usage


def random_prompt(tokens: int) -> list[int]:
    return [random.randrange(1000, 20000) for _ in range(tokens)]


@contextmanager
def serving(*arguments: str | Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Runs a command that prints one line of JSON when it is ready. Yields that, after its pid."""
    command = [PROGRAM, *map(str, arguments), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        try:
            line = process.stdout.readline()
            if not line:
                raise RuntimeError(f"this failed: {' '.join(command)}")
            yield process.pid, json.loads(line)
        finally:
            process.send_signal(signal.SIGTERM)


@contextmanager
def demo(*flags: str | Path) -> Iterator[tuple[int, list[Tenant]]]:
    with serving("demo", *flags) as (pid, ready):
        yield pid, [Tenant(t["base_url"], t["api_key"], ready["model"]) for t in ready["tenants"]]


@contextmanager
def appliance(
    folder: Path, model: str, tenants: Sequence[str], precision: str = "q8", *flags: str
) -> Iterator[list[Tenant]]:
    """`serve`, with these config lines for each tenant, and for each a proxy with these flags."""
    config = "platform = 'simulated'\nlisten = 'localhost:0'\n"
    config += f"precision = '{precision}'\nmodel = '{model}'\n"
    keys = [folder / f"{number}.key" for number in range(len(tenants))]
    for key, lines in zip(keys, tenants, strict=True):
        public = subprocess.check_output([PROGRAM, "keygen", "--out", key], text=True).split()[2]
        config += f"[[tenant]]\nname = '{key.stem}'\npublic_key = '{public}'\n{lines}\n"
    path, policy = folder / "config.toml", folder / "policy.toml"
    path.write_text(config)
    with ExitStack() as stack:
        _, ready = stack.enter_context(serving("serve", "--config", path, "--write-policy", policy))
        proxy = ["proxy", ready["endpoint"], "--policy", policy, "--listen", "localhost:0"]
        proxy += flags
        proxies = [stack.enter_context(serving(*proxy, "--host-storage", "--key", k)) for k in keys]
        yield [Tenant(up["base_url"], up["api_key"], up["model"]) for _, up in proxies]


def bench(*flags: str | int | Path) -> dict[str, float]:
    """One round of `anchorite bench`."""
    command = [PROGRAM, "bench", "--json", "--rounds", "1", *map(str, flags)]
    return {
        name: rounds[0] for name, rounds in json.loads(subprocess.check_output(command)).items()
    }


def family(pid: int) -> list[int]:
    """A process and its descendants."""
    try:
        tasks = list(Path(f"/proc/{pid}/task").iterdir())
        children = [
            int(child) for task in tasks for child in (task / "children").read_text().split()
        ]
    except OSError:
        return []
    return [pid, *(member for child in children for member in family(child))]


def footprints(pid: int) -> dict[str, list[tuple[float, int]]]:
    """By program name, each process's proportional memory in MiB and its descriptors. Needs root."""
    found: dict[str, list[tuple[float, int]]] = {}
    for member in family(pid):
        folder = Path(f"/proc/{member}")
        try:
            lines = (folder / "smaps_rollup").read_text().splitlines()
            memory = sum(int(line.split()[1]) for line in lines if line.startswith("Pss:")) / 1024
            descriptors = len(list((folder / "fd").iterdir()))
            found.setdefault((folder / "comm").read_text().strip(), []).append(
                (memory, descriptors)
            )
        except (FileNotFoundError, ProcessLookupError):
            continue
        except PermissionError:
            raise SystemExit("the appliance's processes show their memory only to root") from None
    return found


def footprint(pid: int) -> tuple[float, int]:
    """The same, summed."""
    each = [process for processes in footprints(pid).values() for process in processes]
    return sum(memory for memory, _ in each), sum(descriptors for _, descriptors in each)


def interleave(runs: dict[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    rates: dict[str, list[float]] = {name: [] for name in runs}
    for number in range(rounds):
        for name in list(runs)[:: -1 if number % 2 else 1]:
            rates[name].append(runs[name]())
    return rates


def summary(values: Sequence[float], digits: int = 1) -> str:
    """The median, and the range."""
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:.{digits}f} ({low:.{digits}f}-{high:.{digits}f})"


def ratios(ours: Sequence[float], theirs: Sequence[float]) -> list[float]:
    """Round by round, so that a drift in the machine's speed cancels."""
    return [a / b for a, b in zip(ours, theirs, strict=True)]
