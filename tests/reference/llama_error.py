"""Prints llama.cpp's log-probability error on a reference file, with its tokens fed back.

Usage: llama_error.py URL_OF_LLAMA_SERVER smollm2-135m.json
"""

import json
import sys
from pathlib import Path
from urllib.request import Request, urlopen


def logprob(url: str, prompt: list[int], token: int) -> float:
    # The bias forces the token. The server reports probabilities from before any bias.
    body = {
        "prompt": prompt,
        "n_predict": 1,
        "temperature": 0,
        "n_probs": 1000,
        "logit_bias": [[token, 1000]],
        "cache_prompt": True,
    }
    request = Request(f"{url}/completion", json.dumps(body).encode())
    with urlopen(request) as response:
        steps = json.load(response).get("completion_probabilities")
    # The server holds back a token that ends inside a character, and its probability with it.
    if not steps:
        return float("nan")
    return next(
        float(entry["logprob"]) for entry in steps[0]["top_logprobs"] if entry["id"] == token
    )


def main() -> None:
    url, path = sys.argv[1:]
    errors = []
    for case in json.loads(Path(path).read_text())["cases"]:
        reply = case["generated_token_ids"]
        for step, expected in enumerate(case["logprobs"]):
            got = logprob(url, case["prompt_token_ids"] + reply[:step], reply[step])
            errors.append(abs(got - expected))
    known = [error for error in errors if error >= 0]
    print(
        json.dumps(
            {
                "tokens": len(known),
                "mean": sum(known) / len(known),
                "largest": max(known),
            }
        )
    )


if __name__ == "__main__":
    main()
