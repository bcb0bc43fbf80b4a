"""Serves models, and asks them through a tenant's proxy."""

import json
import signal
import subprocess
import tempfile
import urllib.request
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

# Takes a route, and a request's fields as keywords.
Post = Callable[..., Any]


@contextmanager
def running(*command: str | Path) -> Iterator[Any]:
    """Yields the line of JSON that the command prints when it is ready."""
    with subprocess.Popen([*command, "--json"], stdout=subprocess.PIPE) as process:
        assert process.stdout
        try:
            yield json.loads(process.stdout.readline())
        finally:
            process.send_signal(signal.SIGINT)


def poster(proxy: dict[str, str]) -> Post:
    def post(route: str, **fields: Any) -> Any:
        headers = {"authorization": f"Bearer {proxy['api_key']}"}
        url = proxy["base_url"].removesuffix("/v1") + route
        request = urllib.request.Request(url, json.dumps(fields).encode(), headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return json.load(reply)

    return post


@contextmanager
def serve(program: str, models: Iterable[str]) -> Iterator[Post]:
    with running(program, "demo", "--precision=bf16", *(f"--model={it}" for it in models)) as demo:
        yield poster(demo["tenants"][0])


@contextmanager
def serve_adapters(
    program: str, model: Path, precision: str, adapters: dict[str, Path]
) -> Iterator[Post]:
    """The model's name is `base`."""
    with tempfile.TemporaryDirectory() as scratch:
        key, config, policy = (Path(scratch, name) for name in ("key", "config", "policy"))
        public = subprocess.check_output([program, "keygen", "--out", key], text=True).split()[2]
        config.write_text(
            f"platform = 'simulated'\nlisten = 'localhost:0'\nprecision = '{precision}'\n"
            f"model = '{model}'\nmodel_name = 'base'\n"
            f"[[tenant]]\nname = 'a'\npublic_key = '{public}'\n"
        )
        flags = [f"--key={key}", f"--policy={policy}", "--listen=localhost:0"]
        flags += [f"--adapter={name}={folder}" for name, folder in adapters.items()]
        with (
            running(program, "serve", "--config", config, "--write-policy", policy) as appliance,
            running(program, "proxy", appliance["endpoint"], *flags) as proxy,
        ):
            yield poster(proxy)
