"""What the connector's scheduler and workers tell each other. They may be different processes."""

import json
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, Self

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata, KVConnectorWorkerMetadata

SEGMENT_TOKENS = 512  # part of what is stored: another length would hit nothing that was stored before


@dataclass(frozen=True)
class Segment:
    """A piece of a prompt, which the store holds as a prompt of its own. Its salt covers the tokens before it."""

    start: int
    tokens: list[int]
    salt: str
    adapter: str | None = None
    """Its name in the store, which the workers fill in."""


def segments_of(prompt: list[int], salt: str | None) -> list[Segment]:
    segments, before = [], sha256(json.dumps(salt).encode())
    for start in range(0, len(prompt), SEGMENT_TOKENS):
        tokens = prompt[start : start + SEGMENT_TOKENS]
        segments.append(Segment(start, tokens, before.hexdigest()))
        before.update(json.dumps(tokens).encode())
    return segments


@dataclass(frozen=True)
class Job:
    """The tokens from `start` to `stop` of a request, the segments that hold them, and all its blocks in vLLM."""

    request: str
    start: int
    stop: int
    segments: list[Segment]
    blocks: list[int]
    lora: Any = None
    """The request's `LoRARequest`."""


@dataclass
class Jobs(KVConnectorMetadata):
    """One step's work for every rank."""

    lookups: list[Job] = field(default_factory=list)
    loads: list[Job] = field(default_factory=list)
    saves: list[Job] = field(default_factory=list)


@dataclass
class Hits(KVConnectorWorkerMetadata):
    """The answers to one step's lookups: by request, the token at which the store's prefix ends."""

    ends: dict[str, int]

    def aggregate(self, other: Self) -> "Hits":
        """A token is a hit only if every rank has its heads."""
        return Hits({request: min(end, other.ends[request]) for request, end in self.ends.items()})
