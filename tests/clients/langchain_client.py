"""LangChain against OPENAI_BASE_URL, with OPENAI_API_KEY and MODEL.

The model may be tiny, so these check the form of each answer and not its wisdom.
"""

import os
from typing import Literal

from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

QUESTION = "What is the capital of France?"
model = ChatOpenAI(
    base_url=os.environ["OPENAI_BASE_URL"],
    model=os.environ["MODEL"],
    temperature=0,
    max_completion_tokens=64,
    max_retries=0,
    timeout=120,
)


class Tide(BaseModel):
    """Gives the height of the tide at a port."""

    port: Literal["Brest", "Cork"]


class Capital(BaseModel):
    city: str
    in_europe: bool


def chat_and_streaming() -> None:
    whole = model.invoke(QUESTION)
    assert "Paris" in whole.text and whole.usage_metadata
    assert "".join(chunk.text for chunk in model.stream(QUESTION)) == whole.text


def tool_call() -> None:
    question = HumanMessage("How high is the tide at Brest?")
    reply = model.bind_tools([Tide], tool_choice="Tide").invoke([question])
    (call,) = reply.tool_calls
    assert call["name"] == "Tide" and Tide(**call["args"])
    result = ToolMessage("4 metres", tool_call_id=call["id"])
    answer = model.bind_tools([Tide]).invoke([question, reply, result])
    assert answer.text or answer.tool_calls


def structured_output() -> None:
    assert isinstance(model.with_structured_output(Capital).invoke(QUESTION), Capital)
    by_call = model.with_structured_output(Capital, method="function_calling")
    assert isinstance(by_call.invoke(QUESTION), Capital)


if __name__ == "__main__":
    for check in [chat_and_streaming, tool_call, structured_output]:
        check()
        print(f"ok: LangChain: {check.__name__}")
