"""Uses the installed wheel. `tests/e2e/packages.rs` runs it, and does what it prints."""

import asyncio
import json
import os
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import anchorite
from anthropic import Anthropic, AsyncAnthropic
from openai import APITimeoutError, AsyncOpenAI, NotFoundError, OpenAI

FACTS = json.loads(sys.argv[1])
URL, ANSWERS = FACTS["url"], FACTS["answers"]
OWN: dict[str, Any] = {"key": "0.key", "policy": Path("policy.toml")}
MESSAGES: Any = [{"role": "user", "content": FACTS["prompt"]}]
GREEDY: dict[str, Any] = {"messages": MESSAGES, "max_tokens": 12, "extra_body": {"temperature": 0}}
ENDLESS: dict[str, Any] = {"messages": MESSAGES, "max_tokens": 4000, "n": 16}
ENDLESS |= {"model": "tiny", "extra_body": {"ignore_eos": True}}


def changed(**settings: object) -> dict[str, Any]:
    return OWN | settings


def tell(what: str) -> None:
    input(what + "\n")


@contextmanager
def raises(kind: type[BaseException], saying: str = "") -> Iterator[list[Any]]:
    caught: list[Any] = []
    try:
        yield caught
    except kind as error:
        caught.append(error)
    assert caught and saying in str(caught[0]), caught


def chat(http: anchorite.Client, model: str = "tiny", api_key: str = "unused") -> str | None:
    client = OpenAI(http_client=http, api_key=api_key, max_retries=0)
    reply = client.chat.completions.create(model=model, **GREEDY)
    return str(reply.choices[0].message.content)


def is_the_vector(vector: list[float]) -> bool:
    return all(abs(a - b) < 1e-6 for a, b in zip(vector, FACTS["vector"], strict=True))


def blocking(http: anchorite.Client) -> None:
    client = OpenAI(http_client=http, api_key="unused")
    assert {name: chat(http, name) for name in ANSWERS} == ANSWERS
    assert "legal" in [model.id for model in client.models.list()]
    chunks = client.chat.completions.create(model="tiny", stream=True, **GREEDY)
    assert "".join(it.choices[0].delta.content or "" for it in chunks) == ANSWERS["tiny"]
    vectors = client.embeddings.create(model="embedder", input=FACTS["prompt"])
    assert is_the_vector(vectors.data[0].embedding)
    with raises(NotFoundError, "No such model"):
        chat(http, "absent")
    claude = Anthropic(http_client=http, api_key="unused")
    with claude.messages.stream(model="legal", **GREEDY) as stream:
        assert "".join(stream.text_stream) == ANSWERS["legal"]


async def concurrent(http: anchorite.AsyncClient) -> None:
    client = AsyncOpenAI(http_client=http, api_key="unused")
    asked = [client.chat.completions.create(model="tiny", **GREEDY) for _ in range(8)]
    assert {it.choices[0].message.content for it in await asyncio.gather(*asked)} == {
        ANSWERS["tiny"]
    }
    vectors = await client.embeddings.create(model="embedder", input=FACTS["prompt"])
    assert is_the_vector(vectors.data[0].embedding)
    claude = AsyncAnthropic(http_client=http, api_key="unused")
    async with claude.messages.stream(model="tiny", **GREEDY) as stream:
        assert "".join([text async for text in stream.text_stream]) == ANSWERS["tiny"]


def carry_on_across_a_restart() -> None:
    http = anchorite.Client(URL, adapters={"legal": "legal"}, **OWN)
    async_http, boots = anchorite.AsyncClient(URL, **OWN), set()
    for restarts in True, False:
        blocking(http)
        asyncio.run(concurrent(async_http))
        boots.add(http.verify().details["claims"]["boot_ca"])
        if restarts:
            tell("restart")
    assert len(boots) == 2
    if not (child := os.fork()):
        os._exit(chat(http) != ANSWERS["tiny"])
    assert os.waitpid(child, 0)[1] == 0 and chat(http) == ANSWERS["tiny"]


def speak_for_users() -> None:
    def cached(http: anchorite.Client, api_key: str = "unused") -> int:
        body = {"model": "tiny", "prompt": "a long prompt " * 20, "max_tokens": 1}
        reply = http.post("/v1/completions", json=body, headers={"x-api-key": api_key})
        return int(reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"])

    root, member = anchorite.Client(URL, **OWN), anchorite.Client(URL, **changed(key="ann.key"))
    assert [cached(root), cached(member), cached(root, FACTS["token"])] == [0, 0, 0]
    assert cached(anchorite.Client(URL, user="bob", **OWN)) > 0


def cancel() -> None:
    # At a frame a second, a stream outlasts the test.
    settings = changed(key="1.key", clock_ms=1000)
    client = OpenAI(http_client=anchorite.Client(URL, **settings), api_key="unused")
    with client.chat.completions.create(stream=True, **ENDLESS) as stream:
        next(stream)
        tell("still open")
    tell("closed")
    with raises(APITimeoutError):
        client.with_options(timeout=0.5, max_retries=0).chat.completions.create(**ENDLESS)
    tell("closed")

    async def cancel_a_task() -> None:
        client = AsyncOpenAI(http_client=anchorite.AsyncClient(URL, **settings), api_key="unused")
        with raises(asyncio.TimeoutError):
            await asyncio.wait_for(client.chat.completions.create(**ENDLESS), 0.5)
        tell("closed")

    asyncio.run(cancel_a_task())


def check_offline() -> None:
    http = anchorite.Client(URL, **OWN)
    assert http.verify(save_evidence="evidence").simulated
    assert anchorite.check_evidence("evidence", policy="policy.toml")
    assert not anchorite.check_evidence("evidence", policy="other.toml")
    client = OpenAI(http_client=http, api_key="x", default_headers={"anchorite-receipt": "true"})
    raw = client.chat.completions.with_raw_response.create(model="tiny", **GREEDY)
    Path("reply").write_bytes(raw.content)
    files: Any = {"policy": "policy.toml", "evidence": "evidence", "request": "request"}
    for more, reasons in (b"", ()), (b"x", ("the request is not the one that was signed",)):
        Path("request").write_bytes(raw.http_request.content + more)
        assert anchorite.check_receipt("reply", **files).reasons == reasons


def name_each_mistake() -> None:
    mistakes: list[tuple[dict[str, Any], str]] = [
        ({"key": "absent.key"}, "absent.key"),
        ({"policy": "0.key"}, "0.key"),
        ({"adapters": {"legal": "tiny"}}, "adapter_config.json"),
        ({"clock_ms": "fast"}, "clock_ms"),
    ]
    for mistake, cause in mistakes:
        with raises(anchorite.AnchoriteError, cause):
            anchorite.Client(URL, **OWN | mistake)


def refuse_another_image() -> None:
    http = anchorite.Client(FACTS["stand_in"], **OWN)
    later = AsyncOpenAI(http_client=anchorite.AsyncClient(FACTS["stand_in"], **OWN), api_key="x")
    for attempt in (
        http.verify,
        lambda: chat(http, api_key=FACTS["token"]),
        lambda: Anthropic(http_client=http, api_key="x").messages.create(model="tiny", **GREEDY),
        lambda: asyncio.run(later.chat.completions.create(model="tiny", **GREEDY)),
    ):
        with raises(anchorite.Refused) as caught:
            attempt()
        (reason,) = pickle.loads(pickle.dumps(caught[0])).reasons
        wanted = "Measurement", FACTS["trusted"], FACTS["other"]
        assert (reason.code, reason.expected, reason.seen) == wanted
    tell("heard nothing")
    # The control: with a policy that trusts that image.
    trusting = anchorite.Client(FACTS["stand_in"], **changed(policy="other.toml"))
    trusting.post("/v1/chat/completions", json={"messages": MESSAGES})
    tell("heard all")


assert "site-packages" in anchorite.__file__
carry_on_across_a_restart()
speak_for_users()
cancel()
check_offline()
name_each_mistake()
refuse_another_image()
