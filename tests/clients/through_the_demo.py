"""Starts the demo on a real model, and uses it with other people's clients."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

HERE = Path(__file__).parent
PROGRAM, MODEL, NODE_FOLDER = sys.argv[1:]
MODELS = {
    "MODEL": MODEL,
    "EMBEDDER": "sentence-transformers/all-MiniLM-L6-v2",
    "RERANKER": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
PYTHON_CLIENTS = [
    "python_openai",
    "langchain_client",
    "agent_frameworks",
    "anthropic_client",
    "llamaindex_client",
]
NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "DO_NOT_TRACK": "1",
}


def run(*command: str, **env: str) -> str:
    return subprocess.check_output(command, text=True, env=os.environ | env, timeout=600)


@contextmanager
def demo(*flags: str) -> Iterator[IO[str]]:
    command = [PROGRAM, "demo", "--precision", "q8", *flags]
    command += [f"--model={name}" for name in MODELS.values()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        try:
            yield process.stdout
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0


def sdks_and_curl(folder: Path) -> None:
    with demo("--json") as output:
        ready = json.loads(output.readline())
        tenant = ready["tenants"][0]
        env = {"OPENAI_BASE_URL": tenant["base_url"], "OPENAI_API_KEY": tenant["api_key"]}
        env["ANTHROPIC_BASE_URL"] = tenant["base_url"].removesuffix("/v1")
        env |= {"ANTHROPIC_API_KEY": tenant["api_key"]} | MODELS | NO_TELEMETRY
        for script in PYTHON_CLIENTS:
            print(run(sys.executable, f"{HERE}/{script}.py", **env), end="")
        for script in "node_openai", "vercel_ai":
            print(run("node", f"{NODE_FOLDER}/{script}.mjs", **env), end="")

        key, ca = ["--key", tenant["key_file"]], str(folder / "ca.pem")
        run(
            PROGRAM, "verify", ready["endpoint"], *key, "--policy", ready["policy"], "--save-ca", ca
        )
        question = [{"role": "user", "content": "What is the capital of France?"}]
        body = {"model": MODEL, "messages": question, "temperature": 0, "max_tokens": 16}
        curl = ["curl", "--silent", "--fail", tenant["direct_url"] + "/chat/completions"]
        curl += ["--header", "Authorization: Bearer " + run(PROGRAM, "token", *key).strip()]
        curl += ["--data", json.dumps(body)]
        for version in "--http1.1", "--http2":
            assert "Paris" in run(*curl, version, "--cacert", ca)
            print(f"test curl {version}, straight to the cell ... ok")
        untrusted_certificate = 60
        assert subprocess.run(curl, check=False).returncode == untrusted_certificate
        print("test curl refuses the cell without its CA ... ok")


def snippets() -> None:
    with demo() as output:
        tour = ""
        while not tour.endswith("Ctrl-C stops.\n"):
            line = output.readline()
            assert line, tour
            tour += line
        assert "Paris" in tour
        paragraphs = tour.split("\n\n")
        curl = next(text for text in paragraphs if text.startswith("curl "))
        assert json.loads(run("sh", "-c", curl + " --silent"))["choices"][0]["message"]["content"]
        python = next(text for text in paragraphs if text.startswith("# Python"))
        assert run(sys.executable, "-c", python).strip()
        print("test the demo's snippets work as pasted ... ok")


with tempfile.TemporaryDirectory() as scratch:
    sdks_and_curl(Path(scratch))
snippets()
