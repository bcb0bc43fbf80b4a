"""Serves the models of vectors.json, and compares their answers with sentence-transformers'."""

import base64
import json
import math
import struct
import sys
from pathlib import Path

from serving import Post, serve

EXPECTED = json.loads(Path(__file__).with_name("vectors.json").read_text())
TEXTS: list[str] = EXPECTED["texts"]


def cosine(ours: list[float], packed: str) -> float:
    theirs = struct.unpack(f"<{len(ours)}e", base64.b64decode(packed))
    # The length shows whether both normalise.
    assert math.isclose(math.hypot(*ours), math.hypot(*theirs), rel_tol=0.01)
    product: float = sum(a * b for a, b in zip(ours, theirs, strict=True))
    return product / math.hypot(*ours) / math.hypot(*theirs)


def check(post: Post) -> None:
    def embed(model: str, texts: list[str]) -> list[list[float]]:
        return [
            it["embedding"]
            for it in post("/v1/embeddings", truncate=True, model=model, input=texts)["data"]
        ]

    for model, expected in EXPECTED["embedders"].items():
        vectors = embed(model, TEXTS)
        cosines = [cosine(*pair) for pair in zip(vectors, expected, strict=True)]
        assert min(cosines) >= 0.999, (model, cosines)
        assert vectors == [embed(model, [text])[0] for text in TEXTS]
        print(f"test {model}: least cosine {min(cosines):.6f}, the same in any batch ... ok")
    for model, logits in EXPECTED["rerankers"].items():
        ranked = post(
            "/v1/rerank", truncate=True, model=model, query=EXPECTED["query"], documents=TEXTS
        )
        scores = {it["index"]: it["relevance_score"] for it in ranked["results"]}
        errors = [abs(math.log(scores[at] / (1 - scores[at])) - it) for at, it in enumerate(logits)]
        assert max(errors) <= 0.1, (model, errors)
        print(f"test {model}: largest error in a logit {max(errors):.4f} ... ok")


with serve(sys.argv[1], EXPECTED["embedders"] | EXPECTED["rerankers"]) as served:
    check(served)
