"""Counts the code in the production guest: lines that are not blank, comments or tests."""

import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TEST_MODULE = re.compile(r"^#\[cfg\(test\)\]\nmod \w+ \{$", re.MULTILINE)
OPTIONAL_MODULE = re.compile(r"#\[cfg\((.+)\)\]\n(?:pub )?mod (\w+);")


def lines(path: Path) -> int:
    code = TEST_MODULE.split(path.read_text())[0]
    return sum(
        bool(line) and not line.startswith("//") for line in map(str.strip, code.splitlines())
    )


def holds(condition: str, features: list[str]) -> bool:
    """Any other condition, such as the architecture, is taken to hold."""
    if found := re.fullmatch(r'(not\()?feature = "([\w-]+)"\)?', condition):
        return (found[2] in features) != bool(found[1])
    return condition != "test"


def crate_lines(folder: Path, features: list[str]) -> int:
    """Leaves out the modules that are for tests, or for a feature that is off."""
    files = [*folder.glob("src/**/*.rs"), *folder.glob("device/*.cu*"), *folder.glob("build.rs")]
    left_out = [
        file.parent / module
        for file in files
        for condition, module in OPTIONAL_MODULE.findall(file.read_text())
        if not holds(condition, features)
    ]
    return sum(
        lines(file) for file in files if not any(map(file.with_suffix("").is_relative_to, left_out))
    )


def count(guest_features: str) -> None:
    tree = "cargo tree --package anchorite-enclave --edges normal,no-proc-macro --prefix none"
    command = [*tree.split(), "--format={p}|{f}", f"--features={guest_features}"]
    listing = subprocess.check_output(command, cwd=ROOT, text=True)
    crates = dict(line.removesuffix(" (*)").split("|") for line in listing.splitlines())
    ours = {
        Path(found[1]): features.split(",")
        for crate, features in crates.items()
        if (found := re.search(r"\((/.*)\)", crate))
    }
    total = 0
    for folder, features in sorted(ours.items()):
        own = crate_lines(folder, features)
        print(f"{own:6} {folder.relative_to(ROOT)}")
        total += own
    print(f"{total:6} in all, on {len(crates) - len(ours)} crates of others")


if __name__ == "__main__":
    for flavour, guest_features in [("CPU", ""), ("GPU", "cuda"), ("cloud", "cloud")]:
        print(f"The {flavour} image:")
        count(guest_features)
