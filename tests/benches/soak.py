"""200 tenants, 8 busy at a time in rotation: nothing may fail, grow, or be left running.

Needs `cargo build --release`, and root to read the appliance's memory.
"""

import argparse
import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from harness import SMALL_MODEL, demo, family, footprint, footprints, random_prompt

TENANTS, BUSY = 200, 8
# The launcher, the supervisor, the router, the vault and the spare engine.
SHARED_PROCESSES = 5


def sample(pid: int) -> dict[str, float]:
    """Cells linger after a request, so their number follows the machine's speed, and is no leak."""
    found = footprints(pid)
    cells, engines = found.pop("anchorite-cell", []), found.pop("anchorite-engin", [])
    shared = [process for processes in found.values() for process in processes]
    return {
        "cells": len(cells),
        "engines": len(engines),
        "MiB of a cell": statistics.median([memory for memory, _ in cells] or [0]),
        "descriptors of a cell": statistics.median([count for _, count in cells] or [0]),
        "MiB of an engine": statistics.median([memory for memory, _ in engines] or [0]),
        "MiB of the shared processes": sum(memory for memory, _ in shared),
        # The supervisor holds a link and a process handle for each cell, and the vault a link.
        "their descriptors, less 3 a cell": sum(count for _, count in shared) - 3 * len(cells),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--seconds", type=int, default=600)
    options = parser.parse_args()
    flags = ["--model", options.model, "--precision", "q8", "--tenants", str(TENANTS)]
    with demo(*flags) as (pid, tenants), ThreadPoolExecutor(BUSY) as pool:
        # Each tenant repeats its prompt, so its sealed cache is in use but does not grow.
        turns = itertools.cycle([(tenant, random_prompt(40)) for tenant in tenants])
        end = time.monotonic() + options.seconds

        def work() -> int:
            done = 0
            while time.monotonic() < end:
                tenant, prompt = next(turns)
                tenant.complete(prompt, 24)
                done += 1
            return done

        workers, samples = [pool.submit(work) for _ in range(BUSY)], []
        while time.monotonic() < end:
            samples.append(sample(pid))
            time.sleep(5)
        print(f"{sum(worker.result() for worker in workers)} requests, none failed")

        # The first third fills the caches.
        third = len(samples) // 3
        grown = []
        for name in samples[-1]:
            earlier, later = (
                statistics.median(figures[name] for figures in part)
                for part in (samples[third:-third], samples[-third:])
            )
            print(f"{name}: {earlier:.1f} in the second third, {later:.1f} in the last")
            if later > 1.1 * earlier + 1 and name != "cells":
                grown.append(name)
        time.sleep(45)
        memory, descriptors = footprint(pid)
        print(f"idle: {len(family(pid))} processes, {memory:.0f} MiB, {descriptors} descriptors")
        if len(family(pid)) != SHARED_PROCESSES:
            raise SystemExit("an idle tenant still has a process")
        if grown:
            raise SystemExit(f"these grew: {', '.join(grown)}")


if __name__ == "__main__":
    main()
