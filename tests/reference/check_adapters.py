"""Serves SmolLM2-135M at each precision, and compares its seeded adapters with PEFT's.

usage: check_adapters.py PROGRAM MODEL_DIR
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import seeded_adapter
from serving import Post, serve_adapters

HERE = Path(__file__).parent
TOLERANCE = 0.05
# In q8 and q4, an adapter's mean error may be this many times the base model's.
LIKE_THE_BASE = 1.5


def errors(post: Post, model: str, prompts: list[list[int]], cases: list[Any]) -> list[float]:
    found = []
    for prompt, case in zip(prompts, cases, strict=True):
        fields = {"prompt": prompt + case["tokens"], "max_tokens": 0, "echo": True, "logprobs": 0}
        (choice,) = post("/v1/completions", model=model, **fields)["choices"]
        scores = choice["logprobs"]["token_logprobs"][len(prompt) :]
        found += [abs(a - b) for a, b in zip(scores, case["logprobs"], strict=True)]
    return found


def check(post: Post, precision: str, adapters: dict[str, Any]) -> None:
    count = len(adapters["all"]["cases"])
    cases = json.loads((HERE / "smollm2-135m.json").read_text())["cases"][:count]
    prompts = [case["prompt_token_ids"] for case in cases]
    own = [case | {"tokens": case["generated_token_ids"]} for case in cases]
    base = statistics.mean(errors(post, "base", prompts, own))
    for name, adapter in adapters.items():
        found = errors(post, name, prompts, adapter["cases"])
        mean, largest = statistics.mean(found), max(found)
        print(f"test {name} in {precision}: mean error {mean:.4f} (the base's {base:.4f}),", end="")
        print(f" largest {largest:.4f}", end="", flush=True)
        if precision == "bf16":
            without = statistics.mean(errors(post, "base", prompts, adapter["cases"]))
            print(f", {without:.2f} without it", end="")
            assert largest <= TOLERANCE and without > TOLERANCE
        else:
            assert mean <= LIKE_THE_BASE * base
        print(" ... ok")


def main() -> None:
    program, model = sys.argv[1], Path(sys.argv[2]).resolve()
    adapters = json.loads((HERE / "adapters/smollm2-135m.json").read_text())["adapters"]
    shape = json.loads((model / "config.json").read_text())
    with tempfile.TemporaryDirectory() as scratch:
        folders = {name: Path(scratch, name) for name in adapters}
        for name, it in adapters.items():
            seeded_adapter.write(folders[name], shape, it["config"], it["ranks"], it["seed"])
        for precision in ("bf16", "q8", "q4"):
            with serve_adapters(program, model, precision, folders) as post:
                check(post, precision, adapters)


if __name__ == "__main__":
    main()
