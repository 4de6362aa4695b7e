"""A batch's key ranges and first keys, and a spec's band, as the one range for each query that kernels take."""

import numpy as np
import torch

from hal._core.errors import HalError
from hal._core.specs import AttentionSpec


def longest_lists(kv_lens: np.ndarray, q_lens: np.ndarray) -> np.ndarray:
    """[tokens]: for each query, how many keys its sequence's longest list has. kv_lens: [seqs, L]."""
    return np.repeat(kv_lens.max(axis=1, initial=0), q_lens)


def visible_ranges(
    attention: AttentionSpec,
    given: torch.Tensor | None,
    first_keys: torch.Tensor | None,
    kv_lens: np.ndarray,
    q_lens: np.ndarray,
) -> torch.Tensor | None:
    """int32 [tokens, 2] on the host, or None if the attention has no key ranges. kv_lens: [seqs, L]."""
    if given is None and first_keys is None and attention.band is None:
        if attention.key_ranges:
            raise HalError(
                "The plan has key_ranges=True, so its ForwardMeta needs key_ranges= of shape [tokens, 2], "
                "or first_keys= of shape [seqs]."
            )
        return None
    if not attention.key_ranges:
        name = "first_keys" if given is None else "key_ranges"
        raise HalError(f"{name} was passed, but the plan has key_ranges=False. Plan AttentionSpec(key_ranges=True).")
    keys = longest_lists(kv_lens, q_lens)
    begin, end = (np.zeros_like(keys), keys) if given is None else _checked_ranges(given, keys)
    if first_keys is not None:
        begin = np.maximum(begin, np.repeat(_checked_first_keys(first_keys, kv_lens.max(axis=1, initial=0)), q_lens))
    if attention.band is not None:
        before, after = attention.band
        positions = keys - np.repeat(np.cumsum(q_lens), q_lens) + np.arange(len(keys))
        begin = begin if before is None else np.maximum(begin, positions - before)
        end = end if after is None else np.clip(positions + after + 1, 0, end)
    return torch.from_numpy(np.stack([np.minimum(begin, end), end], axis=1).astype(np.int32))


def _checked_ranges(given: torch.Tensor, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if given.shape != (len(keys), 2):
        raise HalError(f"key_ranges has shape {tuple(given.shape)}, but must have shape ({len(keys)}, 2).")
    begin, end = given.cpu().numpy().astype(np.int64).T
    if (wrong := (begin < 0) | (begin > end) | (end > keys)).any():
        token = int(wrong.argmax())
        raise HalError(
            f"key_ranges holds [{begin[token]}, {end[token]}] for query {token}, whose sequence has {keys[token]} "
            f"keys. A range needs 0 <= begin <= end <= {keys[token]}."
        )
    return begin, end


def _checked_first_keys(given: torch.Tensor, lengths: np.ndarray) -> np.ndarray:
    first = given.cpu().numpy().astype(np.int64)
    if (wrong := (first < 0) | (first > lengths)).any():
        seq = int(wrong.argmax())
        raise HalError(
            f"first_keys holds {first[seq]} for sequence {seq}, which has {lengths[seq]} keys. "
            f"It must be from 0 to {lengths[seq]}: kv_lens counts the hidden keys too."
        )
    return first
