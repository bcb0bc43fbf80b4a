"""Anthropic's package against ANTHROPIC_BASE_URL, with ANTHROPIC_API_KEY and MODEL."""

import os
from typing import Literal

import anthropic
from anthropic.types import MessageParam, ToolParam
from pydantic import BaseModel

MODEL = os.environ["MODEL"]
QUESTION: list[MessageParam] = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"temperature": 0}
messages = anthropic.Anthropic(max_retries=0).messages


class Tide(BaseModel):
    port: Literal["Brest", "Cork"]


def streaming_and_counting() -> None:
    with messages.stream(model=MODEL, max_tokens=64, messages=QUESTION, extra_body=GREEDY) as it:
        assert "Paris" in "".join(it.text_stream)
        usage = it.get_final_message().usage
    count = messages.count_tokens(model=MODEL, messages=QUESTION).input_tokens
    assert count == usage.input_tokens + (usage.cache_read_input_tokens or 0)


def tool_call() -> None:
    tools: list[ToolParam] = [{"name": "tide", "input_schema": Tide.model_json_schema()}]
    turns: list[MessageParam] = [{"role": "user", "content": "How high is the tide at Brest?"}]
    with messages.stream(
        model=MODEL,
        max_tokens=64,
        messages=turns,
        tools=tools,
        tool_choice={"type": "tool", "name": "tide"},
        extra_body=GREEDY,
    ) as stream:
        reply = stream.get_final_message()
    (call,) = reply.content
    assert reply.stop_reason == "tool_use" and call.type == "tool_use"
    Tide.model_validate(call.input)
    turns += [
        {"role": "assistant", "content": reply.content},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "4 metres"}],
        },
    ]
    assert messages.create(model=MODEL, max_tokens=16, messages=turns, tools=tools).content


def structured_output() -> None:
    reply = messages.parse(
        model=MODEL, max_tokens=64, messages=QUESTION, output_format=Tide, extra_body=GREEDY
    )
    assert isinstance(reply.parsed_output, Tide)


def errors() -> None:
    try:
        messages.create(model="no-such-model", max_tokens=1, messages=QUESTION)
    except anthropic.NotFoundError as error:
        assert "not_found_error" in error.message
    else:
        raise AssertionError("an unknown model answered")


if __name__ == "__main__":
    for check in [streaming_and_counting, tool_call, structured_output, errors]:
        check()
        print(f"ok: anthropic: {check.__name__}")
