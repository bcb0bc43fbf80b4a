"""openai-agents and Pydantic AI, at their defaults, against OPENAI_BASE_URL with MODEL.

The model may be tiny, so these check the form of each answer and not its wisdom.
"""

import asyncio
import os
from typing import Literal

import agents
import pydantic_ai
from openai.types.responses import ResponseTextDeltaEvent
from pydantic import BaseModel
from pydantic_ai.models.openai import OpenAIResponsesModelSettings

MODEL = os.environ["MODEL"]
QUESTION = "What is the capital of France?"
TIDES = "How high is the tide at Brest?"
asked: list[str] = []


class Capital(BaseModel):
    city: Literal["Paris", "Lyon"]
    in_europe: bool


def tide(port: Literal["Brest", "Cork"]) -> str:
    """Gives the height of the tide at a port."""
    asked.append(port)
    return "4 metres"


async def openai_agents() -> None:
    agents.set_tracing_disabled(True)
    greedy = agents.ModelSettings(temperature=0, max_tokens=100)
    # It takes what stands before a name's first slash for a provider.
    agent = agents.Agent(name="guide", model=f"openai/{MODEL}", model_settings=greedy)
    run, joined = agents.Runner.run_streamed(agent, QUESTION), ""
    async for event in run.stream_events():
        if event.type == "raw_response_event" and isinstance(event.data, ResponseTextDeltaEvent):
            joined += event.data.delta
    assert "Paris" in joined and joined == run.final_output

    forced = greedy.resolve(agents.ModelSettings(tool_choice="tide"))
    caller = agent.clone(tools=[agents.function_tool(tide)], model_settings=forced)
    assert (await agents.Runner.run(caller, TIDES)).final_output and asked

    reply = await agents.Runner.run(agent.clone(output_type=Capital), QUESTION)
    assert isinstance(reply.final_output, Capital)


async def pydantic_ai_agents() -> None:
    model = f"openai:{MODEL}"
    greedy = OpenAIResponsesModelSettings(temperature=0, max_tokens=100)
    async with pydantic_ai.Agent(model, model_settings=greedy).run_stream(QUESTION) as stream:
        assert "Paris" in "".join([piece async for piece in stream.stream_text(delta=True)])

    # An output function is a tool that the model has to call.
    caller = pydantic_ai.Agent(model, model_settings=greedy, output_type=tide)
    called = await caller.run(TIDES)
    assert called.output == "4 metres" and asked
    plain = pydantic_ai.Agent(model, model_settings=greedy)
    assert (await plain.run("Say that again.", message_history=called.all_messages())).output

    by_tool = pydantic_ai.Agent(model, model_settings=greedy, output_type=Capital)
    assert isinstance((await by_tool.run(QUESTION)).output, Capital)
    native = await plain.run(QUESTION, output_type=pydantic_ai.NativeOutput(Capital))
    assert isinstance(native.output, Capital)


if __name__ == "__main__":
    for check in [openai_agents, pydantic_ai_agents]:
        asked.clear()
        asyncio.run(check())
        print(f"ok: {check.__name__}: streaming, a tool call and structured output")
