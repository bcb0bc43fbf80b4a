"""Runs Anchorite interleaved with its rivals, and prints the tables of docs/performance.md.

LLAMA_BIN and IK_BIN are the folders of native builds of llama.cpp and of ik_llama.cpp. Either will do,
but the groups of several tenants need llama.cpp's llama-server. Make NAME-F16.gguf, NAME-BF16.gguf,
NAME-Q8_0.gguf and NAME-Q4_0.gguf from the same model with their own tools. Build Anchorite with
`cargo build --release --bins --examples`.
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.request import urlopen

from harness import PROGRAM, ROOT, bench, interleave, ratios, summary

THREADS = str(os.cpu_count())
# Which of the two 16-bit formats is faster depends on the processor.
RIVAL_FORMATS = {"bf16": ["F16", "BF16"], "q8": ["Q8_0"], "q4": ["Q4_0"]}
RIVALS = {"llama.cpp": "LLAMA_BIN", "ik_llama.cpp": "IK_BIN"}
Run = Callable[[], float]


@dataclass
class Contest:
    model: str
    gguf: str

    def ours(self, figure: str, precision: str, *flags: str | int) -> Run:
        """Through the proxy, attested, sandboxed, and sealing to a folder."""

        def run() -> float:
            with tempfile.TemporaryDirectory() as folder:
                own = ["--model", self.model, "--precision", precision, "--dir", folder]
                return bench(*own, *flags)[f"{figure}_tokens_per_second"]

        return run

    def bare(self, work: str) -> Run:
        command = [str(ROOT / "target/release/examples/bench"), self.model, "q8", THREADS, work]
        return lambda: json.loads(subprocess.check_output(command))["tokens_per_second"]

    def file(self, precision: str) -> str:
        return f"{self.gguf}-{RIVAL_FORMATS[precision][0]}.gguf"

    def llama_bench(self, rival: str, precision: str, prompt: int, depth: int) -> Run:
        """Its engine alone, which spares it a server's costs. The fastest setting counts."""
        files = ",".join(f"{self.gguf}-{name}.gguf" for name in RIVAL_FORMATS[precision])
        command = [str(Path(os.environ[RIVALS[rival]], "llama-bench")), "-m", files]
        flags = f"-t {THREADS} -r 1 -o json -fa 0,1 -p {prompt} "
        if rival == "llama.cpp":
            flags += f"-n {0 if prompt else 128} -d {depth}"
        else:
            flags += "-rtr 1 " + (
                f"-n 0 -gp {depth},128" if depth else f"-n {0 if prompt else 128}"
            )

        def run() -> float:
            output = subprocess.check_output(command + flags.split(), stderr=subprocess.DEVNULL)
            return float(max(result["avg_ts"] for result in json.loads(output)))

        return run

    def rivals(self, precision: str, prompt: int = 0, depth: int = 0) -> dict[str, Run]:
        present = [rival for rival, variable in RIVALS.items() if variable in os.environ]
        return {rival: self.llama_bench(rival, precision, prompt, depth) for rival in present}

    @contextmanager
    def llama_server(self, threads: str, slots: int, context: int = 512) -> Iterator[list[str]]:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        flags = (
            f"--host 127.0.0.1 --port {port} -t {threads} -np {slots} -c {slots * context} -fa on"
        )
        command = [
            str(Path(os.environ["LLAMA_BIN"], "llama-server")),
            "-m",
            self.file("q8"),
            *flags.split(),
        ]
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as server:
            try:
                while not is_up(port):
                    if server.poll() is not None:
                        raise SystemExit(f"this failed: {' '.join(command)}")
                    time.sleep(0.05)
                yield ["--target", f"http://127.0.0.1:{port}/v1,none"]
            finally:
                server.kill()

    def shared(self, streams: int) -> Run:
        def run() -> float:
            with self.llama_server(THREADS, streams) as target:
                return bench(*target, "--streams", streams)["output_tokens_per_second"]

        return run

    def separate(self, count: int) -> Run:
        def run() -> float:
            threads = str(max(1, int(THREADS) // count))
            with ExitStack() as stack:
                servers = [stack.enter_context(self.llama_server(threads, 1)) for _ in range(count)]
                return bench(*(flag for target in servers for flag in target))[
                    "output_tokens_per_second"
                ]

        return run

    def limit(self, group: str, machine: dict[str, float]) -> float | None:
        """Tokens a second, if decoding only read the weights and prefill only multiplied."""
        work, _, precision = group.partition("-")
        config = json.loads(Path(self.model, "config.json").read_text())
        if any("experts" in key for key in config):
            return None
        if work in ("decode", "depth"):
            weight_bytes = os.path.getsize(self.file(precision))
            return machine["bytes_per_second"] / weight_bytes
        if work == "prefill":
            # A prompt skips the output matrix.
            tables = 1 if config.get("tie_word_embeddings") else 2
            weights = os.path.getsize(f"{self.gguf}-F16.gguf") / 2
            weights -= tables * int(config["vocab_size"] * config["hidden_size"])
            kind = "bf16" if precision == "bf16" else "integer"
            return machine[f"{kind}_products_per_second"] / weights
        return None

    def crowd(self, tenants: int) -> dict[str, Run]:
        return {
            "process": self.ours("output", "q8", "--tenants", tenants),
            "shared llama-server": self.shared(tenants),
            "pooled": self.ours("output", "q8", "--tenants", tenants, "--isolation", "pooled"),
            "llama-server each": self.separate(tenants),
        }

    def groups(self) -> dict[str, dict[str, Run]]:
        """The runs of a group take turns."""
        decode: tuple[str | int, ...] = ("--prompt-tokens", 1)
        prefill: tuple[str | int, ...] = ("--prompt-tokens", 512, "--max-tokens", 1)
        groups = {}
        if "LLAMA_BIN" in os.environ:
            groups = {f"tenants-{count}": self.crowd(count) for count in (1, 2, 4, 8)}
            groups["tenants-8"] |= {
                "one tenant": self.ours("output", "q8", "--streams", 8),
                "process, not in step": self.ours("output", "q8", "--tenants", 8, "--out-of-step"),
            }
        for precision in RIVAL_FORMATS:
            for work, flags, rivals in [
                ("decode", decode, self.rivals(precision)),
                ("depth", ("--prompt-tokens", 2048), self.rivals(precision, depth=2048)),
                ("prefill", prefill, self.rivals(precision, prompt=512)),
            ]:
                figure = "prefill" if work == "prefill" else "decode"
                groups[f"{work}-{precision}"] = {
                    "Anchorite": self.ours(figure, precision, *flags)
                } | rivals
        groups["prefill-bf16"]["with bf16_inputs"] = self.ours(
            "prefill", "bf16", *prefill, "--bf16-inputs"
        )
        groups["overhead"] = {
            "Anchorite": self.ours("decode", "q8", *decode),
            "bare engine": self.bare("decode"),
        }
        return groups


def is_up(port: int) -> bool:
    try:
        urlopen(f"http://127.0.0.1:{port}/health", timeout=5).close()
    except OSError:
        return False
    return True


def chart(results: dict[str, dict[str, list[float]]]) -> str:
    """Throughput against tenants, as SVG."""
    counts = [count for count in (1, 2, 4, 8) if f"tenants-{count}" in results]
    names = ["process", "pooled", "shared llama-server", "llama-server each"]
    lines = {n: [statistics.median(results[f"tenants-{c}"][n]) for c in counts] for n in names}
    top = (int(max(max(rates) for rates in lines.values())) // 50 + 1) * 50

    def x(count: int) -> int:
        return 60 + 55 * (count - 1)

    def y(rate: float) -> int:
        return round(270 - 240 * rate / top)

    parts = ['<rect width="640" height="320" fill="white"/>']
    parts += ['<text x="10" y="16">output tokens/s</text><text x="230" y="310">tenants</text>']
    for rate in range(0, top + 1, 50):
        parts += [
            f'<path d="M60 {y(rate)}H445" stroke="#ddd"/><text x="24" y="{y(rate) + 4}">{rate}</text>'
        ]
    parts += [f'<text x="{x(count) - 4}" y="290">{count}</text>' for count in counts]
    for index, colour in enumerate(["#0072b2", "#009e73", "#d55e00", "#777"]):
        rates = zip(counts, lines[names[index]], strict=True)
        points = " ".join(f"{x(count)},{y(rate)}" for count, rate in rates)
        parts += [f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>']
        parts += [f'<text x="470" y="{40 + 20 * index}" fill="{colour}">{names[index]}</text>']
    head = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 320" font-family="sans-serif" '
    return head + 'font-size="13">\n' + "\n".join(parts) + "\n</svg>\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the model's folder")
    parser.add_argument("gguf", help="NAME, with its folder")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", help="groups, such as decode-q8 or tenants-8")
    parser.add_argument("--chart", type=Path, help="write the chart of the tenants-N groups here")
    parser.add_argument("--audit", action="store_true", help="instead, audit a shared llama-server")
    options = parser.parse_args()
    if "LLAMA_BIN" not in os.environ and (options.audit or "IK_BIN" not in os.environ):
        parser.error("set LLAMA_BIN, or IK_BIN, to the folder that holds llama-bench")
    contest = Contest(options.model, options.gguf)
    if options.audit:
        with contest.llama_server(THREADS, 4, context=4096) as target:
            raise SystemExit(subprocess.call([PROGRAM, "audit", *target, *target]))

    groups, results = contest.groups(), {}
    if unknown := set(options.only or []) - set(groups):
        parser.error(f"there is no group {', '.join(unknown)}; there are {', '.join(groups)}")
    machine = json.loads(subprocess.check_output(ROOT / "target/release/examples/limits"))
    print(*(f"{name}: {value / 1e9:.1f} G" for name, value in machine.items()))
    for group in options.only or groups:
        rates = results[group] = interleave(groups[group], options.rounds)
        rivals = [name for name in rates if "llama" in name or "bare" in name]
        for name, values in rates.items():
            against = [] if name in rivals else rivals
            times = [f"{summary(ratios(values, rates[rival]), 2)} x {rival}" for rival in against]
            if len(engines := [rates[it] for it in against if it in RIVALS]) > 1:
                fastest = [max(both) for both in zip(*engines, strict=True)]
                times.append(f"{summary(ratios(values, fastest), 2)} x the fastest")
            if limit := contest.limit(group, machine):
                times.append(f"{statistics.median(values) / limit:.0%} of the limit")
            print(f"{group:<13} {name:<21} {summary(values):<22}", *times, flush=True)
    if options.chart:
        options.chart.write_text(chart(results))


if __name__ == "__main__":
    main()
