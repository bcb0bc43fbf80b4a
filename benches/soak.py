"""200 tenants, 8 busy at a time in rotation: nothing may fail, grow, or be left running.

Needs `cargo build --release`, and root to read the appliance's memory.
"""

import argparse
import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from harness import SMALL_MODEL, demo, family, footprint, random_prompt

TENANTS, BUSY = 200, 8
# The launcher, the supervisor, the router and the vault.
SHARED_PROCESSES = 4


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
            samples.append(footprint(pid))
            time.sleep(5)
        print(f"{sum(worker.result() for worker in workers)} requests, none failed")

        # The first third fills the caches.
        third = len(samples) // 3
        for index, name in enumerate(["MiB of memory", "descriptors"]):
            earlier, later = (
                statistics.median(sample[index] for sample in part)
                for part in (samples[third:-third], samples[-third:])
            )
            print(f"{name}: {earlier:.0f} in the second third, {later:.0f} in the last")
            if later > 1.1 * earlier:
                raise SystemExit(f"{name} grew")
        time.sleep(45)
        memory, descriptors = footprint(pid)
        print(f"idle: {len(family(pid))} processes, {memory:.0f} MiB, {descriptors} descriptors")
        if len(family(pid)) != SHARED_PROCESSES:
            raise SystemExit("an idle tenant still has a process")


if __name__ == "__main__":
    main()
