"""A checksum of every byte of some tensors, at about the speed of memory, and the same on every device.

A tensor's bytes are laid out as rows of 64-bit words. Each row gives a sum with random odd weights, and each column of
a block a plain sum. The rows' sums see any change of value or order. They are weak only in a word's top bits, such as a
float's sign, where two changes can cancel. Those then show in their columns.
"""

import functools
import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

_WIDTH = 1021  # a prime, so that no matrix's rows or columns line up with these
_ROW_BYTES = 8 * _WIDTH
_BLOCK_ROWS = 512  # about 4 MiB, which the processor still has in its caches for the second sum
_BLOCKS_AT_ONCE = 32
_BYTES_FOR_A_THREAD = 8 << 20
_WEIGHTS = np.frombuffer(hashlib.shake_128(b"kv-hal").digest(_ROW_BYTES), "<i8") | 1


def checksums(tensors: Sequence[torch.Tensor]) -> list[bytes]:
    """A digest of each tensor's dtype, shape and values. It does not depend on strides."""
    distinct = {id(each): each for each in tensors}  # tied weights are read once
    digests = dict(zip(distinct, _checksums([_dense(each) for each in distinct.values()]), strict=True))
    return [digests[id(each)] for each in tensors]


def _checksums(tensors: list[torch.Tensor]) -> list[bytes]:
    flat = [_bytes_of(each) if each.is_cpu and each.is_contiguous() else None for each in tensors]
    size = _ROW_BYTES * _BLOCK_ROWS
    # `Tensor.numpy` would forbid resizing the tensor ever after.
    arrays = [np.empty(0, np.uint8) if each is None else np.from_dlpack(each) for each in flat]
    blocks = [[array[start : start + size] for start in range(0, len(array), size)] for array in arrays]
    summed = iter(_in_threads([block for own in blocks for block in own]))
    digests = []
    for tensor, in_place, own in zip(tensors, flat, blocks, strict=True):
        sums = _sums_of_copy(tensor) if in_place is None else [next(summed) for _ in own]
        digests.append(hashlib.sha256(f"{tensor.dtype}{tuple(tensor.shape)}".encode() + b"".join(sums)).digest())
    return digests


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        tensor = tensor.as_subclass(torch.Tensor)
    if tensor.is_quantized:
        return tensor.dequantize()
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8)


def _in_threads(blocks: list[np.ndarray]) -> list[bytes]:
    threads = min(torch.get_num_threads(), sum(map(len, blocks)) // _BYTES_FOR_A_THREAD)
    if threads < 2:
        return list(map(_block_sums, blocks))
    sums = [b""] * len(blocks)

    def share(first: int) -> None:
        sums[first::threads] = [_block_sums(block) for block in blocks[first::threads]]

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(share, range(threads)))
    return sums


def _block_sums(block: np.ndarray) -> bytes:
    whole = len(block) - len(block) % _ROW_BYTES
    words = block[:whole].view(np.int64).reshape(-1, _WIDTH)
    return _digest(np.einsum("ij,j->i", words, _WEIGHTS), np.einsum("ij->j", words), block[whole:])


def _digest(*parts: np.ndarray) -> bytes:
    return hashlib.sha256(b"".join(part.tobytes() for part in parts)).digest()


def _sums_of_copy(tensor: torch.Tensor) -> list[bytes]:
    """The same sums in torch, for a tensor that numpy cannot see as it lies. Only the sums leave its device."""
    flat, size = _bytes_of(tensor), _ROW_BYTES * _BLOCK_ROWS
    if flat.storage_offset() % 8:
        flat = flat.clone()
    blocks, rows = (len(flat) - len(flat) % unit for unit in (size, _ROW_BYTES))
    parts = list(flat[:blocks].view(-1, size).split(_BLOCKS_AT_ONCE)) if blocks else []
    parts += [flat[blocks:rows][None]] if blocks < len(flat) else []
    sums: list[np.ndarray] = []
    for part in parts:
        words = part.flatten().view(torch.int64).view(len(part), part.shape[1] // _ROW_BYTES, _WIDTH)
        sums.extend(torch.cat([(words * _weights_on(flat.device)).sum(2), words.sum(1)], 1).cpu().numpy())
    return [_digest(each) for each in sums[:-1]] + [_digest(each, flat[rows:].cpu().numpy()) for each in sums[-1:]]


@functools.cache
def _weights_on(device: torch.device) -> torch.Tensor:
    return torch.from_numpy(_WEIGHTS).to(device)
