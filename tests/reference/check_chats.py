"""Serves one model of chats.json, and compares its answers with transformers'.

usage: check_chats.py PROGRAM MODEL [--tools]
"""

import json
import sys
from pathlib import Path
from typing import Any

from serving import Post, serve

TOLERANCE = 0.05
PORT = {"type": "string", "description": "The port's name"}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": description,
            "parameters": {"type": "object", "properties": {"port": PORT}, "required": ["port"]},
        },
    }
    for name, description in [
        ("get_wind_speed", "The present wind speed at a port"),
        ("get_tide_height", "The present height of the tide at a port"),
    ]
]


def check_case(post: Post, case: dict[str, Any]) -> list[float]:
    """Returns the error in each token's log probability."""
    assert post("/tokenize", messages=case["messages"])["tokens"] == case["prompt"]
    steps = len(case["tokens"])
    forced = post(
        "/v1/completions",
        prompt=case["prompt"] + case["tokens"],
        max_tokens=0,
        echo=True,
        logprobs=0,
    )
    scores = forced["choices"][0]["logprobs"]["token_logprobs"][-steps:]
    free = post(
        "/v1/chat/completions",
        messages=case["messages"],
        max_tokens=steps,
        temperature=0,
        logprobs=True,
    )
    chosen = [it["logprob"] for it in free["choices"][0]["logprobs"]["content"]]
    # Its own choices are transformers', to the first step where two tokens are all but tied.
    clear = next((at for at, it in enumerate(case["margins"]) if it < 2 * TOLERANCE), steps - 1)
    assert all(abs(chosen[at] - scores[at]) < 1e-5 for at in range(clear)), (chosen, scores)
    return [abs(ours - theirs) for ours, theirs in zip(scores, case["logprobs"], strict=True)]


def check_tools(post: Post) -> None:
    messages = [{"role": "user", "content": "How high is the tide at Brest right now?"}]

    def ask() -> Any:
        reply = post(
            "/v1/chat/completions", messages=messages, tools=TOOLS, temperature=0, max_tokens=600
        )
        return reply["choices"][0]["message"]

    first = ask()
    assert first.get("tool_calls"), first
    (call,) = first["tool_calls"]
    assert call["function"]["name"] == "get_tide_height", call
    assert json.loads(call["function"]["arguments"]) == {"port": "Brest"}, call
    messages += [first, {"role": "tool", "tool_call_id": call["id"], "content": '{"metres": 4.73}'}]
    second = ask()
    assert "4.73" in (second["content"] or "") and not second.get("tool_calls"), second
    print(f"test it chooses a tool and uses its result: {second['content']!r} ... ok")


def main() -> None:
    program, model, *options = sys.argv[1:]
    cases = json.loads(Path(__file__).with_name("chats.json").read_text())["models"][model]
    with serve(program, [model]) as post:
        errors = [error for case in cases for error in check_case(post, case)]
        assert max(errors) <= TOLERANCE, errors
        print(f"test {model}: largest error {max(errors):.4f} in {len(errors)} tokens ... ok")
        if options == ["--tools"]:
            check_tools(post)


if __name__ == "__main__":
    main()
