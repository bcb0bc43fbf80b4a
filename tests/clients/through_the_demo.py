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
PROGRAM, MODEL, NODE_SCRIPT = sys.argv[1:]


def run(*command: str, **env: str) -> str:
    return subprocess.check_output(command, text=True, env=os.environ | env, timeout=600)


@contextmanager
def demo(*flags: str) -> Iterator[IO[str]]:
    command = [PROGRAM, "demo", "--model", MODEL, "--precision", "q8", *flags]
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
        for script in "python_openai.py", "langchain_client.py":
            print(run(sys.executable, str(HERE / script), MODEL=MODEL, **env), end="")
        print(run("node", NODE_SCRIPT, MODEL=MODEL, **env), end="")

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
