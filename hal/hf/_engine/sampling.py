"""Chooses the next token from the logits."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypedDict

import torch
import transformers

from hal._core import values
from hal._core.errors import HalError


class SamplingOptions(TypedDict, total=False):
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    seed: int | None
    eos_token_id: int | Sequence[int] | None


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Greedy, unless `temperature` is above 0, or it is None and one of top_k, top_p and min_p is given."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    eos_token_id: int | Sequence[int] | None = None

    def __post_init__(self) -> None:
        if self.temperature is not None and values.real("temperature", self.temperature) < 0:
            raise HalError(f"temperature must be 0 (greedy) or more, not {self.temperature}.")
        for name, share in (("top_p", self.top_p), ("min_p", self.min_p)):
            if share is not None and not 0 <= values.real(name, share) <= 1:
                raise HalError(f"{name} must be from 0 to 1, not {share}.")
        if self.top_k is not None:
            values.integer("top_k", self.top_k)
        if self.repetition_penalty is not None:
            values.positive("repetition_penalty", self.repetition_penalty)
        if self.seed is not None:
            values.integer("seed", self.seed, least=0, most=2**64 - 1)

    @cached_property
    def _filters(self) -> list[Any]:
        filters = [] if self.top_k is None else [transformers.TopKLogitsWarper(int(self.top_k))]
        if self.top_p is not None:
            filters.append(transformers.TopPLogitsWarper(float(self.top_p)))
        if self.min_p is not None:
            filters.append(transformers.MinPLogitsWarper(float(self.min_p)))
        return filters

    @cached_property
    def _temperature(self) -> float:
        return float(bool(self._filters) if self.temperature is None else self.temperature)

    def generators(self, count: int) -> list[torch.Generator | None]:
        """One for each prompt, so that its tokens do not depend on how prompts are batched."""
        if not self._temperature:
            return [None] * count
        seeds = random.Random(int(torch.randint(2**62, ()) if self.seed is None else self.seed))
        return [torch.Generator().manual_seed(seeds.getrandbits(63)) for _ in range(count)]

    def stop_tokens(self, model: Any) -> set[int]:
        stops: Any = self.eos_token_id
        if stops is None:
            stops = getattr(getattr(model, "generation_config", None) or model.config, "eos_token_id", None)
        listed = () if stops is None else stops if isinstance(stops, list | tuple | set) else (stops,)
        return {values.integer("eos_token_id", token, least=0) for token in listed}

    def pick(
        self, logits: torch.Tensor, histories: Sequence[Sequence[int]], generators: Sequence[torch.Generator | None]
    ) -> list[int]:
        """Chooses a token for each request, from logits [requests, vocab]."""
        if self.repetition_penalty is not None:
            penalise = transformers.RepetitionPenaltyLogitsProcessor(float(self.repetition_penalty))
            rows = zip(histories, logits, strict=True)
            logits = torch.cat([penalise(torch.tensor([seen], device=row.device), row[None]) for seen, row in rows])
        peaks, best = logits.max(-1, keepdim=True)
        if not self._temperature:
            return best[:, 0].tolist()
        logits = (logits - peaks) / max(self._temperature, 1e-30)
        for keep in self._filters:
            logits = keep(None, logits)
        shares = zip(logits.softmax(-1).cpu(), generators, strict=True)
        return [int(torch.multinomial(row, 1, generator=generator)) for row, generator in shares]
