"""Runs `anchorite evidence check` on each case in a folder, and compares it with expected.json."""

import json
import subprocess
import sys
from pathlib import Path


def mismatches(program: str, case: Path) -> list[str]:
    expected = json.loads((case / "expected.json").read_text())
    command = [program, "evidence", "check", str(case), "--at", expected["valid_at"], "--json"]
    result = subprocess.run(command, capture_output=True, check=False)
    seen = json.loads(result.stdout) | {"status": result.returncode}
    expected["accepted"] = not expected["refuse_because"]
    expected["status"] = 0 if expected["accepted"] else 1
    keys = ["accepted", "status", "platform", "measurement", "report_data", "nonce"]
    return [
        f"{key} is {seen.get(key)}, not {expected[key]}"
        for key in keys
        if key in expected and seen.get(key) != expected[key]
    ]


def main() -> None:
    program, folder = sys.argv[1:]
    cases = sorted(path.parent for path in Path(folder).glob("*/expected.json"))
    results = {case.name: mismatches(program, case) for case in cases}
    for name, wrong in results.items():
        print(f"test {name} ... {'FAILED: ' + '; '.join(wrong) if wrong else 'ok'}")
    sys.exit(not results or any(results.values()))


if __name__ == "__main__":
    main()
