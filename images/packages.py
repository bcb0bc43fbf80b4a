#!/usr/bin/env python3
"""Packs the Python wheel and the Node tarball, from the libraries that cargo has built."""

import argparse
import base64
import gzip
import hashlib
import io
import json
import platform
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VERSION = tomllib.loads((ROOT / "Cargo.toml").read_text("utf-8"))["workspace"]["package"]["version"]
Files = dict[str, bytes]

METADATA = f"""\
Metadata-Version: 2.4
Name: anchorite
Version: {VERSION}
Summary: Verifies an Anchorite appliance, and only then talks to it
License-Expression: Apache-2.0
License-File: LICENSE
License-File: THIRD-PARTY-NOTICES
Requires-Python: >=3.10
Requires-Dist: anyio>=4.7
Requires-Dist: httpx2
"""


def sources(folder: str) -> Files:
    return {path.name: path.read_bytes() for path in (ROOT / folder).iterdir() if path.is_file()}


def stripped(library: Path) -> bytes:
    with tempfile.NamedTemporaryFile() as file:
        subprocess.run(["strip", "-o", file.name, library], check=True)
        return Path(file.name).read_bytes()


def licences(crate: str) -> Files:
    notices = subprocess.check_output([sys.executable, ROOT / "images/notices.py", crate])
    return {"LICENSE": (ROOT / "LICENSE").read_bytes(), "THIRD-PARTY-NOTICES": notices}


def under(folder: str, files: Files) -> Files:
    return {f"{folder}/{name}": files[name] for name in sorted(files)}


def record_line(name: str, data: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
    return f"{name},sha256={digest},{len(data)}\n"


def wheel(built: Path, out: Path) -> Path:
    # The library links only glibc and libgcc_s, so it runs wherever glibc is as new as here.
    tag = f"cp310-abi3-manylinux_{platform.libc_ver()[1].replace('.', '_')}_{platform.machine()}"
    info, native = f"anchorite-{VERSION}.dist-info", stripped(built / "libanchorite_python.so")
    files = under(
        "anchorite", sources("attestation/python/anchorite") | {"_native.abi3.so": native}
    )
    files |= under(f"{info}/licenses", licences("anchorite-python"))
    about = f"Wheel-Version: 1.0\nGenerator: anchorite\nRoot-Is-Purelib: false\nTag: {tag}\n"
    files |= under(info, {"METADATA": METADATA.encode(), "WHEEL": about.encode()})
    record = "".join(record_line(*file) for file in files.items()) + f"{info}/RECORD,,\n"
    files[f"{info}/RECORD"] = record.encode()
    path = out / f"anchorite-{VERSION}-{tag}.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return path


def tarball(built: Path, out: Path) -> Path:
    files = sources("attestation/node/package") | licences("anchorite-node")
    manifest = json.loads(files["package.json"]) | {"version": VERSION}
    files["package.json"] = json.dumps(manifest, indent=2).encode()
    files["anchorite.node"] = stripped(built / "libanchorite_node.so")
    path = out / f"anchorite-{VERSION}.tgz"
    with gzip.GzipFile(path, "w", 6, mtime=0) as file, tarfile.open(None, "w", file) as archive:
        for name, data in under("package", files).items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("built", type=Path, help="such as target/release")
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    try:
        arguments.out.mkdir(parents=True, exist_ok=True)
        for pack in wheel, tarball:
            print(pack(arguments.built, arguments.out))
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
