"""What a LoRA adapter on all linear layers costs, through the proxy, against its base model.

usage: adapters.py MODEL_DIR [--rank N] [--rounds N] [PRECISION...]
"""

import argparse
import json
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from harness import ROOT, Tenant, appliance, interleave, random_prompt, ratios, summary

sys.path.append(str(ROOT / "tests/reference"))
import seeded_adapter

DECODED, PROMPT = 128, 512
# Longer than the wipe delay.
PAUSE = 2.5


def decode(tenant: Tenant) -> float:
    started = time.perf_counter()
    first, _, _ = tenant.complete(random_prompt(1), DECODED + 1)
    return DECODED / (time.perf_counter() - started - first)


def prefill(tenant: Tenant) -> float:
    tenant.complete(random_prompt(1), 1)
    return PROMPT / tenant.complete(random_prompt(PROMPT), 1)[0]


def first_token_after_a_pause(tenant: Tenant) -> float:
    time.sleep(PAUSE)
    return 1000 * tenant.complete(random_prompt(8), 1)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("precisions", nargs="*", default=["bf16", "q8", "q4"])
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_intermixed_args()
    model, rank = arguments.model.resolve(), arguments.rank
    shape = json.loads((model / "config.json").read_text())
    for precision in arguments.precisions:
        with tempfile.TemporaryDirectory() as scratch:
            folder, config = Path(scratch), {"peft_type": "LORA", "r": rank, "lora_alpha": rank}
            ranks = [rank] * len(seeded_adapter.shapes(shape))
            seeded_adapter.write(folder / "tuned", shape, config, ranks, 1)
            flag = f"--adapter=tuned={folder / 'tuned'}"
            with appliance(folder, str(model), [""], precision, flag) as (base,):
                both = {"base": base, "adapter": replace(base, model="tuned")}
                for work, unit, rounds in [
                    (decode, "tokens/s", arguments.rounds),
                    (prefill, "tokens/s", arguments.rounds),
                    (first_token_after_a_pause, "ms", 3),
                ]:
                    runs = interleave(
                        {name: partial(work, it) for name, it in both.items()}, rounds
                    )
                    ours, theirs = runs["adapter"], runs["base"]
                    print(
                        f"{precision} {work.__name__}: {summary(ours)} against {summary(theirs)}"
                        f" {unit}, ratio {summary(ratios(ours, theirs), 3)}"
                    )


if __name__ == "__main__":
    main()
