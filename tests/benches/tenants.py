"""What a tenant costs and what its sealed cache saves. Needs `cargo build --release`."""

import argparse
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import SMALL_MODEL, appliance, bench, demo, footprint, random_prompt, ratios, summary


def restore(model: str, precision: str, rounds: int) -> None:
    cold, warm, shares = [], [], []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            prompt, runs = random_prompt(2000), []
            for _ in range(2):
                with demo("--model", model, "--precision", precision, "--dir", folder) as (
                    _,
                    tenants,
                ):
                    time.sleep(0.5)
                    runs.append(tenants[0].complete(prompt, 16))
        (cold_time, cold_text, _), (warm_time, warm_text, usage) = runs
        if cold_text != warm_text:
            raise SystemExit("the answer changed across the restart")
        cold.append(cold_time * 1000)
        warm.append(warm_time * 1000)
        shares.append(usage["prompt_tokens_details"]["cached_tokens"] / len(prompt) * 100)
    print(
        f"first token of 2,000: cold {summary(cold, 0)} ms, after a restart {summary(warm, 0)} ms"
    )
    print(f"  {summary(ratios(cold, warm))} times sooner, {summary(shares)}% cached")


def sealing(model: str, _precision: str, rounds: int) -> None:
    tenants = ["", "quota.sealed_memory = 0"]
    with tempfile.TemporaryDirectory() as folder, appliance(Path(folder), model, tenants) as pair:
        rates: list[list[float]] = [[], []]
        for number in range(4 * rounds):
            for index in (0, 1) if number % 2 else (1, 0):
                # Three requests in a row, so that sealing one falls into the time of the next.
                figures = bench(*pair[index].target(), "--requests", 3, "--max-tokens", 64)
                rates[index].append(figures["output_tokens_per_second"])
                time.sleep(0.2)
    print(f"throughput with sealing, over that without: {summary(ratios(*rates), 3)}")


def idle(model: str, precision: str, rounds: int) -> None:
    """A tenant's engine ends 2 seconds after its last request, and its cell much later."""
    times: dict[str, list[float]] = {"no process": [], "no engine": [], "warm": []}
    with demo("--model", model, "--precision", precision, "--tenants", str(rounds)) as (_, tenants):
        for tenant in tenants:
            for state, pause in zip(times, (0.5, 3, 0.5), strict=True):
                time.sleep(pause)
                times[state].append(tenant.complete(random_prompt(32), 1)[0] * 1000)
    for state, own in times.items():
        slower = summary(ratios(own, times["warm"]), 2)
        print(f"first token of 32, {state}: {summary(own, 0)} ms, {slower} times a warm one's")


def memory(model: str, precision: str, _rounds: int) -> None:
    peaks = []
    for count in 1, 8:
        flags = ["--model", model, "--precision", precision, "--tenants", str(count)]
        with demo(*flags) as (pid, tenants), ThreadPoolExecutor(count) as pool:
            work = [pool.submit(tenant.complete, random_prompt(128), 128) for tenant in tenants]
            peak = 0.0
            while not all(job.done() for job in work):
                peak = max(peak, footprint(pid)[0])
                time.sleep(0.1)
            for job in work:
                job.result()
        peaks.append(peak)
    print(f"peak memory for each further busy tenant: {(peaks[1] - peaks[0]) / 7:.1f} MiB")


def main() -> None:
    works: dict[str, Callable[[str, str, int], None]]
    works = {work.__name__: work for work in (restore, sealing, idle, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--precision", default="q8")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=works, default=works)
    options = parser.parse_args()
    model = str(Path(options.model).resolve()) if Path(options.model).is_dir() else options.model
    for name in options.only:
        works[name](model, options.precision, options.rounds)


if __name__ == "__main__":
    main()
