"""The checksum of a model's tensors."""

import random

import pytest
import torch

from hal.hf._inspect.checksum import checksums


def weights(*shape, dtype=torch.float32):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0)).to(dtype)


CHANGES = {
    "all signs": lambda w: w.neg_(),
    "the signs of every other column": lambda w: w[:, 1::2].neg_(),
    "the signs of one column": lambda w: w[:, 3].neg_(),
    "two signs in a row": lambda w: w[5, 3:8:4].neg_(),
    "four signs in a square": lambda w: w[4:6, 3:8:4].neg_(),
    "two rows swapped": lambda w: w.copy_(w[[1, 0, *range(2, len(w))]]),
    "two numbers swapped": lambda w: w[7, :5:4].copy_(w[7, :5:4].flip(0)),
    "heads permuted": lambda w: w.copy_(w.unflatten(0, (4, -1)).roll(1, 0).flatten(0, 1)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(8, 8), (64, 256), (1200, 2048)])
def test_a_change_that_a_plain_sum_misses_shows(shape, dtype):
    original = weights(*shape, dtype=dtype)
    changed = [original.clone() for _ in CHANGES]
    for tensor, change in zip(changed, CHANGES.values(), strict=True):
        change(tensor)
    assert len(set(checksums([original, *changed]))) == 1 + len(CHANGES)


def test_any_one_bit_shows():
    tensor, chosen = weights(5000), random.Random(0)
    seen, raw = checksums([tensor]), tensor.numpy().view("uint8")
    for bit in [0, 63, 8 * len(raw) - 1, *chosen.sample(range(64, 8 * len(raw) - 1), 200)]:
        raw[bit // 8] ^= 1 << bit % 8
        seen += checksums([tensor])
    assert len(set(seen)) == 204


@pytest.mark.parametrize("shape", [(3, 5), (64, 100), (1021, 1024), (2100, 2047)])
def test_it_is_the_same_in_numpy_in_threads_and_in_the_code_for_devices(shape, monkeypatch):
    tensor = weights(*shape)
    strided = tensor.T.contiguous().T
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    alone = checksums([tensor, strided])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert len({*alone, *checksums([tensor, tensor.clone()])}) == 1


def test_every_kind_of_tensor_is_read_and_left_as_it_was():
    plain = torch.arange(6.0)
    kinds = [plain, plain.view(2, 3), plain.int(), plain[1:], plain[2], plain[:0], plain > 2, plain[:1].expand(6)]
    assert len(set(checksums(kinds))) == len(kinds)
    assert checksums([plain.to_sparse(), torch.nn.Parameter(plain)]) == checksums([plain, plain])
    plain.resize_(100)


def test_its_value_does_not_depend_on_the_machine():
    assert checksums([torch.arange(5000, dtype=torch.int32)])[0].hex()[:16] == "d811e18b8fb2be15"
