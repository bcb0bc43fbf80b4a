#!/usr/bin/env python3
"""Prints the licences of the crates that are built into ours, by default `anchorite`."""

import json
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TARGET = "x86_64-unknown-linux-gnu"
LICENCE_FILE = re.compile(r"(?i)(licen[cs]e|copying|copyright|notice)(?!.*\.(rs|py|sh)$)")
RULE = "=" * 100


def cargo(*arguments: str) -> str:
    command = ["cargo", *arguments, "--locked", "--quiet"]
    try:
        return subprocess.check_output(command, cwd=ROOT, encoding="utf-8")
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: cannot list the crates: {error}")


def licence_texts(crate: Path) -> set[str]:
    """Looks in subfolders too, where crates keep the licences of the C code that they bundle."""
    files = (path for path in crate.rglob("*") if LICENCE_FILE.match(path.name) and path.is_file())
    return {path.read_text("utf-8", "replace").strip("\n") for path in files}


def main() -> None:
    # The metadata also lists crates that only tests and unused features need.
    ours = [f"-p={name}" for name in sys.argv[1:] or ["anchorite"]]
    tree = cargo("tree", *ours, "--edges=normal", "--prefix=none", f"--target={TARGET}")
    linked = {tuple(line.split()[:2]) for line in tree.splitlines()}
    metadata = json.loads(cargo("metadata", "--format-version=1", f"--filter-platform={TARGET}"))
    lines = ["Anchorite is built with these crates. The texts of their licences follow.", ""]
    users = defaultdict(list)
    for crate in sorted(metadata["packages"], key=lambda crate: (crate["name"], crate["version"])):
        if crate["source"] is None or (crate["name"], f"v{crate['version']}") not in linked:
            continue
        name = f"{crate['name']} {crate['version']}"
        lines.append(f"{name}: {crate['license'] or 'see its text'}")
        texts = licence_texts(Path(crate["manifest_path"]).parent)
        if not texts:
            credit = ", ".join(filter(None, [*crate["authors"], crate["repository"]]))
            lines.append(f"    It is published without a licence file, by: {credit}")
        for text in sorted(texts):
            users[text].append(name)
    for text, names in users.items():
        lines += ["", RULE, *names, RULE, "", text]
    sys.stdout.buffer.write("\n".join([*lines, ""]).encode())


if __name__ == "__main__":
    main()
