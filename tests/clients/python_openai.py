"""The official Python package against OPENAI_BASE_URL, with OPENAI_API_KEY and MODEL.

The model may be tiny, so these check the form of each answer and not its wisdom.
"""

import os
from typing import Any, Literal

import openai
from openai.types.chat import ChatCompletionMessageParam
from pydantic import BaseModel

MODEL = os.environ["MODEL"]
GREEDY: dict[str, Any] = {"model": MODEL, "temperature": 0, "max_completion_tokens": 64}
ENCODERS = [os.environ["EMBEDDER"], os.environ["RERANKER"]]
QUESTION: list[ChatCompletionMessageParam] = [
    {"role": "user", "content": "What is the capital of France?"}
]
client = openai.OpenAI(max_retries=0, timeout=120)


class Tide(BaseModel):
    """Gives the height of the tide at a port."""

    port: Literal["Brest", "Cork"]


class Capital(BaseModel):
    city: str
    in_europe: bool


def models() -> None:
    assert [model.id for model in client.models.list()] == [MODEL, *ENCODERS]
    assert client.models.retrieve(MODEL).id == MODEL


def chat_and_streaming() -> None:
    whole = client.chat.completions.create(messages=QUESTION, **GREEDY)
    assert "Paris" in whole.choices[0].message.content
    *chunks, last = client.chat.completions.create(
        messages=QUESTION, stream=True, stream_options={"include_usage": True}, **GREEDY
    )
    joined = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert joined == whole.choices[0].message.content
    assert last.choices == [] and last.usage.total_tokens == whole.usage.total_tokens
    assert last.usage.prompt_tokens_details.cached_tokens > 0


def tool_call() -> None:
    messages: list[Any] = [{"role": "user", "content": "How high is the tide at Brest?"}]
    tools = [openai.pydantic_function_tool(Tide)]
    with client.chat.completions.stream(
        messages=messages,
        tools=tools,
        tool_choice="required",
        parallel_tool_calls=False,
        **GREEDY,
    ) as stream:
        choice = stream.get_final_completion().choices[0]
    assert choice.finish_reason == "tool_calls" and choice.message.tool_calls
    (call,) = choice.message.tool_calls
    assert isinstance(call.function.parsed_arguments, Tide)
    messages += [
        choice.message,
        {"role": "tool", "tool_call_id": call.id, "content": "4 metres"},
    ]
    reply = client.chat.completions.create(messages=messages, tools=tools, **GREEDY)
    assert reply.choices[0].message.content or reply.choices[0].message.tool_calls


def structured_output() -> None:
    reply = client.chat.completions.parse(messages=QUESTION, response_format=Capital, **GREEDY)
    assert isinstance(reply.choices[0].message.parsed, Capital)


def scored_completion() -> None:
    prompt = "The capital of France is"
    reply = client.completions.create(
        model=MODEL, prompt=prompt, echo=True, logprobs=2, max_tokens=3, temperature=0
    )
    choice = reply.choices[0]
    assert choice.text.startswith(prompt) and choice.logprobs and choice.logprobs.token_logprobs
    assert "".join(choice.logprobs.tokens or []) == choice.text
    first, *others = choice.logprobs.token_logprobs
    assert first is None and all(logprob <= 0 for logprob in others)


def refusal() -> None:
    try:
        client.chat.completions.create(messages=QUESTION, logit_bias={"99999999": 4}, **GREEDY)
    except openai.BadRequestError as error:
        assert error.param == "logit_bias"
    else:
        raise AssertionError("a token beyond the vocabulary was accepted")


if __name__ == "__main__":
    checks = [
        models,
        chat_and_streaming,
        tool_call,
        structured_output,
        scored_completion,
        refusal,
    ]
    for check in checks:
        check()
        print(f"ok: Python openai: {check.__name__}")
