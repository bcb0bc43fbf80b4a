"""Embeds 256 passages of 128 tokens, in turns with ONNX Runtime in float32.

Needs `cargo build --release`, onnxruntime, and the model exported to ONNX with its batch
and length left open.
"""

import argparse
import json
import os
import random
import time
import urllib.request
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

import numpy as np
from harness import Tenant, demo, interleave, ratios, summary

PASSAGES, TOKENS = 256, 128
# Each is one token in BERT's vocabulary.
WORDS = [
    "the",
    "tide",
    "at",
    "port",
    "is",
    "high",
    "low",
    "ship",
    "water",
    "harbor",
    "moon",
    "wind",
    "north",
    "boat",
    "river",
    "sea",
]
Run = Callable[[], float]


def rate(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return PASSAGES / (time.perf_counter() - started)


def ours(tenant: Tenant, passages: list[str]) -> Run:
    body = json.dumps({"input": passages, "encoding_format": "base64"}).encode()
    headers = {"authorization": f"Bearer {tenant.api_key}"}
    request = urllib.request.Request(f"{tenant.base_url}/embeddings", body, headers)

    def work() -> None:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            assert json.load(reply)["usage"]["prompt_tokens"] == PASSAGES * TOKENS

    return lambda: rate(work)


def onnx_runtime(file: Path, model: Path, passages: list[str]) -> Run:
    """The model alone, without tokenizing, pooling or a server. The fastest batch size counts."""
    runtime = import_module("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = os.cpu_count()
    session = runtime.InferenceSession(file, options)
    vocabulary = json.loads((model / "tokenizer.json").read_text())["model"]["vocab"]
    ids = np.array([[vocabulary[word] for word in f"[CLS] {it} [SEP]".split()] for it in passages])
    inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}

    def in_batches(size: int) -> Callable[[], None]:
        def work() -> None:
            for at in range(0, PASSAGES, size):
                session.run(None, {name: it[at : at + size] for name, it in inputs.items()})

        return work

    return lambda: max(rate(in_batches(size)) for size in (1, 4, 32))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the model's folder")
    parser.add_argument("onnx", type=Path)
    parser.add_argument("--precision", default="q8")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    # The tokenizer adds two.
    passages = [" ".join(random.choices(WORDS, k=TOKENS - 2)) for _ in range(PASSAGES)]
    with demo("--model", options.model, "--precision", options.precision) as (_, tenants):
        runs = {"Anchorite": ours(tenants[0], passages)}
        runs["ONNX Runtime"] = onnx_runtime(options.onnx, options.model, passages)
        rates = interleave(runs, options.rounds)
    for name, values in rates.items():
        print(f"{name}: {summary(values)} passages/s")
    print(f"ratio: {summary(ratios(*rates.values()), 2)}")


if __name__ == "__main__":
    main()
