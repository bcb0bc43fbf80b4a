"""Counts the code in the production guest: lines that are not blank, comments or tests."""

import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TEST_MODULE = re.compile(r"^#\[cfg\(test\)\]\nmod \w+ \{$", re.MULTILINE)
OPTIONAL_MODULE = re.compile(r'#\[cfg\((?:test|feature = "([\w-]+)")\)\]\n(?:pub )?mod (\w+);')


def lines(path: Path) -> int:
    code = TEST_MODULE.split(path.read_text())[0]
    return sum(
        bool(line) and not line.startswith("//") for line in map(str.strip, code.splitlines())
    )


def crate_lines(folder: Path, features: list[str]) -> int:
    """Leaves out the modules that are for tests, or for a feature that is off."""
    optional = OPTIONAL_MODULE.findall((folder / "src/lib.rs").read_text())
    left_out = {module for feature, module in optional if not feature or feature not in features}
    files = [*folder.glob("src/**/*.rs"), *folder.glob("device/*.cu*"), *folder.glob("build.rs")]
    return sum(
        lines(file)
        for file in files
        if not left_out.intersection(file.relative_to(folder).with_suffix("").parts)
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
    for flavour, guest_features in [("CPU", ""), ("GPU", "cuda")]:
        print(f"The {flavour} image:")
        count(guest_features)
