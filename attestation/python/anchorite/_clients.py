"""HTTP clients that the `openai` and `anthropic` SDKs take as `http_client`."""

import os
from collections.abc import Mapping
from typing import Any

import httpx2

from ._native import Task
from ._offline import Path, Verdict, to_verdict
from ._transport import Transport, wait, wait_async

# As the SDKs' own. A reply that is not streamed is silent until it is whole.
TIMEOUT = 600


class _Verifying:
    def __init__(
        self,
        url: str,
        *,
        key: Path,
        policy: Path,
        user: str | None = None,
        host_storage: bool = False,
        clock_ms: int | None = None,
        adapters: Mapping[str, Path] | None = None,
        adapter_bases: Mapping[str, str] | None = None,
    ) -> None:
        """Reads the files, and connects to nothing yet. Each setting is a flag of `anchorite proxy`.

        `key` is the tenant's key file or a credential, and `adapters` gives each one's folder.
        """
        self._verifying = Transport(
            url=url,
            key=key,
            policy=policy,
            user=user,
            host_storage=host_storage,
            clock_ms=clock_ms,
            adapters=dict(adapters or {}),
            adapter_bases=dict(adapter_bases or {}),
        )
        # Without `trust_env`, HTTPS_PROXY would give some requests a transport that verifies nothing.
        settings: dict[str, Any] = {"transport": self._verifying, "trust_env": False}
        settings |= {"timeout": TIMEOUT, "base_url": "https://anchorite.invalid"}
        super().__init__(**settings)

    def _verify(self, save_evidence: Path | None) -> Task:
        folder = None if save_evidence is None else os.fspath(save_evidence)
        return self._verifying.session().verify(folder)


class Client(_Verifying, httpx2.Client):
    """Sends every request to the appliance, and only once that has met the policy."""

    def verify(self, *, save_evidence: Path | None = None) -> Verdict:
        """Raises `Refused` now, and not at the first request."""
        return to_verdict(wait(self._verify(save_evidence)))


class AsyncClient(_Verifying, httpx2.AsyncClient):
    """As `Client`, for asyncio or Trio."""

    async def verify(self, *, save_evidence: Path | None = None) -> Verdict:
        """Raises `Refused` now, and not at the first request."""
        return to_verdict(await wait_async(self._verify(save_evidence)))
