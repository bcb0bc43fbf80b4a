"""Verifies an Anchorite appliance, and only then talks to it.

import anchorite
http = anchorite.Client("llm.example.com", key="tenant.key", policy="policy.toml")
client = OpenAI(http_client=http, api_key="unused")
"""

from ._clients import AsyncClient, Client
from ._errors import AnchoriteError, Reason, Refused, Unreachable
from ._offline import Verdict, check_evidence, check_receipt

__all__ = [
    "AnchoriteError",
    "AsyncClient",
    "Client",
    "Reason",
    "Refused",
    "Unreachable",
    "Verdict",
    "check_evidence",
    "check_receipt",
]
