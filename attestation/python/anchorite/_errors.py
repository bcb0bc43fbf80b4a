"""What this package raises."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import httpx2

from ._native import NativeError


class AnchoriteError(Exception):
    """A file, a setting or a request cannot be used."""


class Unreachable(AnchoriteError, httpx2.NetworkError):
    """The connection failed. An SDK tries again, and then raises its own connection error."""


@dataclass(frozen=True)
class Reason:
    """One check that an appliance failed."""

    code: str
    title: str
    expected: str
    seen: str
    advice: str


class Refused(AnchoriteError):
    """The appliance failed the policy, and was sent no key, token or prompt."""

    def __init__(self, message: str, reasons: Sequence[Reason] = ()) -> None:
        super().__init__(message)
        self.reasons = tuple(reasons)

    def __reduce__(self) -> tuple[Any, ...]:
        return Refused, (str(self), self.reasons)


@cache
def _refusal_type(sdk_error: type[Exception] | None) -> type[Refused]:
    """Anthropic's SDK retries any error that is not its own, and calls it a connection error."""
    return (
        type("Refused", (Refused, sdk_error), {"__module__": "anchorite"}) if sdk_error else Refused
    )


@contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except NativeError as error:
        failure = json.loads(error.args[0])
        if failure["kind"] == "refused":
            refused = _refusal_type(getattr(sys.modules.get("anthropic"), "AnthropicError", None))
            raise refused(failure["message"], [Reason(**it) for it in failure["reasons"]]) from None
        kind = Unreachable if failure["kind"] == "unreachable" else AnchoriteError
        raise kind(failure["message"]) from None
