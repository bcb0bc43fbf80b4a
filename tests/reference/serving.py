"""Serves models with `anchorite demo`, and asks them through a tenant's proxy."""

import json
import signal
import subprocess
import urllib.request
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

# Takes a route, and a request's fields as keywords.
Post = Callable[..., Any]


@contextmanager
def serve(program: str, models: Iterable[str]) -> Iterator[Post]:
    command = [program, "demo", "--json", "--precision=bf16", *(f"--model={it}" for it in models)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as demo:
        assert demo.stdout
        try:
            tenant = json.loads(demo.stdout.readline())["tenants"][0]

            def post(route: str, **fields: Any) -> Any:
                headers = {"authorization": f"Bearer {tenant['api_key']}"}
                url = tenant["base_url"].removesuffix("/v1") + route
                request = urllib.request.Request(url, json.dumps(fields).encode(), headers)
                with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                    request
                ) as reply:
                    return json.load(reply)

            yield post
        finally:
            demo.send_signal(signal.SIGINT)
