"""Fails if a command, flag or metric of the release is gone.

surface.py OLD_PROGRAM NEW_PROGRAM OLD_FOLDER NEW_FOLDER

Each folder is one that record.py wrote with that program as the appliance.
"""

import re
import subprocess
import sys
from pathlib import Path


def commands(program: str, *words: str) -> set[str]:
    """Each command under these words, alone and with each of its flags."""
    text = subprocess.check_output([program, *words, "--help"], text=True)
    flags = re.findall(r"^ +(?:-\w, )?(--[\w-]+)", text, re.MULTILINE)
    found = {" ".join([*words, flag]) for flag in flags}
    listed = text.partition("Commands:\n")[2].partition("\n\n")[0]
    for name in set(re.findall(r"^  (\S+)", listed, re.MULTILINE)) - {"help"}:
        found |= commands(program, *words, name)
    return found


def metrics(folder: str) -> set[str]:
    """Each metric with its type, and with each of its labels."""
    text = (Path(folder) / "snp.metrics.txt").read_text()
    found = set(re.findall(r"^# TYPE (.*)", text, re.MULTILINE))
    for name, labels in re.findall(r"^(\w+)\{(.*)\}", text, re.MULTILINE):
        found |= {f"{name}{{{label}}}" for label in re.findall(r'(\w+)="', labels)}
    return found


if __name__ == "__main__":
    old_program, new_program, old_folder, new_folder = sys.argv[1:]
    for kind, old, new in [
        ("flags", commands(old_program), commands(new_program)),
        ("metrics and labels", metrics(old_folder), metrics(new_folder)),
    ]:
        if not old or old - new:
            sys.exit(f"of the release's {len(old)} {kind}, these are gone: {sorted(old - new)}")
        print(f"all {len(old)} {kind} of the release are there")
