"""Counts the code in the guest's program: lines that are not blank, comments or tests."""

import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TEST_MODULE = re.compile(r"^#\[cfg\(test\)\]\nmod \w+ \{$", re.MULTILINE)
TEST_ONLY = {"checks", "testing"}


def lines(path: Path) -> int:
    code = TEST_MODULE.split(path.read_text())[0]
    return sum(
        bool(line) and not line.startswith("//") for line in map(str.strip, code.splitlines())
    )


def main() -> None:
    tree = "cargo tree --package anchorite-enclave --edges normal,no-proc-macro --prefix none"
    listing = subprocess.check_output(tree.split(), cwd=ROOT, text=True)
    crates = {line.removesuffix(" (*)") for line in listing.splitlines()}
    ours = sorted(Path(found[1]) for crate in crates if (found := re.search(r"\((/.*)\)", crate)))
    total = 0
    for folder in ours:
        files = [*folder.glob("src/**/*.rs"), *folder.glob("device/*.cu*")]
        count = sum(
            lines(file)
            for file in files
            if file.suffix != ".cubin"
            and not TEST_ONLY.intersection(file.relative_to(folder).with_suffix("").parts)
        )
        print(f"{count:6} {folder.relative_to(ROOT)}")
        total += count
    print(f"{total:6} in all, on {len(crates) - len(ours)} crates of others")


if __name__ == "__main__":
    main()
