"""Serves the models of vectors.json, and compares their answers with sentence-transformers'."""

import base64
import json
import math
import signal
import struct
import subprocess
import sys
import urllib.request
from pathlib import Path
from typing import Any

EXPECTED = json.loads(Path(__file__).with_name("vectors.json").read_text())
TEXTS: list[str] = EXPECTED["texts"]


def post(tenant: dict[str, str], route: str, **fields: Any) -> Any:
    body = json.dumps(fields | {"truncate": True}).encode()
    headers = {"authorization": f"Bearer {tenant['api_key']}"}
    request = urllib.request.Request(tenant["base_url"] + route, body, headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        return json.load(reply)


def cosine(ours: list[float], packed: str) -> float:
    theirs = struct.unpack(f"<{len(ours)}e", base64.b64decode(packed))
    # The length shows whether both normalise.
    assert math.isclose(math.hypot(*ours), math.hypot(*theirs), rel_tol=0.01)
    product: float = sum(a * b for a, b in zip(ours, theirs, strict=True))
    return product / math.hypot(*ours) / math.hypot(*theirs)


def check(tenant: dict[str, str]) -> None:
    def embed(model: str, texts: list[str]) -> list[list[float]]:
        return [
            it["embedding"] for it in post(tenant, "/embeddings", model=model, input=texts)["data"]
        ]

    for model, expected in EXPECTED["embedders"].items():
        vectors = embed(model, TEXTS)
        cosines = [cosine(*pair) for pair in zip(vectors, expected, strict=True)]
        assert min(cosines) >= 0.999, (model, cosines)
        assert vectors == [embed(model, [text])[0] for text in TEXTS]
        print(f"test {model}: least cosine {min(cosines):.6f}, the same in any batch ... ok")
    for model, logits in EXPECTED["rerankers"].items():
        ranked = post(tenant, "/rerank", model=model, query=EXPECTED["query"], documents=TEXTS)
        scores = {it["index"]: it["relevance_score"] for it in ranked["results"]}
        errors = [abs(math.log(scores[at] / (1 - scores[at])) - it) for at, it in enumerate(logits)]
        assert max(errors) <= 0.1, (model, errors)
        print(f"test {model}: largest error in a logit {max(errors):.4f} ... ok")


models = [f"--model={name}" for name in EXPECTED["embedders"] | EXPECTED["rerankers"]]
command = [sys.argv[1], "demo", "--json", "--precision=bf16", *models]
with subprocess.Popen(command, stdout=subprocess.PIPE) as demo:
    assert demo.stdout
    try:
        check(json.loads(demo.stdout.readline())["tenants"][0])
    finally:
        demo.send_signal(signal.SIGINT)
