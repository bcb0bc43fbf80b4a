"""Checks saved evidence and receipts, with no network."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from . import _native
from ._errors import translated

Path = str | os.PathLike[str]


@dataclass(frozen=True)
class Verdict:
    """It is true only if it is accepted."""

    accepted: bool
    reasons: tuple[str, ...]
    simulated: bool
    """No hardware stands behind it, so it proves nothing."""
    details: dict[str, Any] = field(repr=False)
    """All that the command prints with `--json`."""

    def __bool__(self) -> bool:
        return self.accepted


def to_verdict(text: str | bytes) -> Verdict:
    details = json.loads(text)
    simulated = details.get("simulated", details.get("platform") == "simulated")
    return Verdict(details["accepted"], tuple(details["reasons"]), simulated, details)


def _check(check: Callable[[str], str], at: datetime | None, **paths: Path | None) -> Verdict:
    with translated():
        return to_verdict(
            check(json.dumps(paths | {"at": at and at.isoformat()}, default=os.fspath))
        )


def check_evidence(
    folder: Path, *, policy: Path | None = None, at: datetime | None = None
) -> Verdict:
    """As `anchorite evidence check`. `at` must have a time zone."""
    return _check(_native.check_evidence, at, path=folder, policy=policy)


def check_receipt(
    path: Path,
    *,
    policy: Path,
    request: Path | None = None,
    reply: Path | None = None,
    evidence: Path | None = None,
    at: datetime | None = None,
) -> Verdict:
    """As `anchorite receipt check`: a kept receipt, a folder of them, or with `evidence` a reply."""
    files = {"request": request, "reply": reply, "evidence": evidence}
    return _check(_native.check_receipt, at, path=path, policy=policy, **files)
