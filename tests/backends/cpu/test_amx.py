"""What is particular to tiles. It runs on a processor with AMX, and on the model in test_sanitisers.py's build."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hal
from hal_backends.cpu import _native
from hal_conformance._results import Request
from hal_conformance._session import Session
from tests.backends.cpu.batches import GROUPED, QUANTISED, REFERENCE, TOLERANCE, fitting, make_batch
from tests.backends.cpu.test_select import exact_choice, select, whole_numbers


class Counts(ctypes.Structure):
    _fields_ = [(name, ctypes.c_long) for name in ("requests", "grants", "configured_threads", "products")]


LIBRARY = ctypes.CDLL(_native.__file__)
COUNTS = Counts.in_dll(LIBRARY, "hal_tile_counts") if hasattr(LIBRARY, "hal_tile_counts") else None
pytestmark = pytest.mark.skipif("amx" not in _native.supported_isas(), reason="needs AMX, or its model and AVX-512")
on_the_model = pytest.mark.skipif(COUNTS is None, reason="needs the model of AMX")


@pytest.fixture
def amx(monkeypatch):
    monkeypatch.setenv("HAL_CPU_ISA", "amx")
    return hal.get_backend("cpu")


def batch_of(cache="bfloat16", heads=16, kv_lens=(301,), q_lens=(3,), dtype=torch.bfloat16, **form):
    torch.manual_seed(0)
    spec = fitting(cache, 72, "token", num_kv_heads=1, **form)
    return make_batch(spec, hal.AttentionSpec(num_heads=heads, scale=spec.head_dim**-0.5), kv_lens, q_lens, dtype)


def assert_matches_the_reference(backend, batch):
    (out, lse), (right, right_lse) = batch.run(backend), batch.run(REFERENCE)
    torch.testing.assert_close(out, right, atol=TOLERANCE[out.dtype], rtol=TOLERANCE[out.dtype])
    torch.testing.assert_close(lse, right_lse, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("cache", ["bfloat16", *QUANTISED, *GROUPED])
def test_tiles_that_queries_and_keys_do_not_fill(amx, cache):
    assert_matches_the_reference(amx, batch_of(cache, 1, [16, 31, 97, 161, 290], [16, 17, 32, 33, 49]))


@pytest.mark.parametrize("cache", ["int8", "int4"])
def test_a_rotated_query_keeps_its_sixteen_bits(amx, cache):
    assert_matches_the_reference(amx, batch_of(cache, rotate=True))


def test_nans_of_an_earlier_call_change_no_bit(amx):
    torch.set_num_threads(1)
    batch, earlier = batch_of(kv_lens=[37]), batch_of()
    earlier.run(amx)
    right = batch.run(amx)
    for tensor in (earlier.layer.key, earlier.layer.value, earlier.q):
        tensor.fill_(torch.nan)
    earlier.run(amx)
    assert all(map(torch.equal, batch.run(amx), right))


def test_a_last_unit_of_one_query_leaves_its_neighbours_sums_alone(amx):
    """Its splits go to different threads, whose running sums lie side by side."""
    batch = batch_of(heads=1, kv_lens=[4200], q_lens=[385])
    torch.set_num_threads(1)
    right = batch.run(amx)
    torch.set_num_threads(16)
    assert all(map(torch.equal, batch.run(amx), right))


def test_select_with_one_query_stays_within_its_memory(amx):
    batch, weights = whole_numbers(hal.CacheSpec.mla(latent_dim=32, rope_dim=0, dtype="bfloat16"), 1, [70], [1])
    weights.fill_(1)
    with ThreadPoolExecutor(1) as fresh:  # a new thread's working memory is no larger than this call needs
        assert fresh.submit(select, amx, batch, weights, 9).result().tolist() == exact_choice(batch, weights, 9)


@on_the_model
@pytest.mark.parametrize(
    ("form", "in_tiles"),
    [
        *(({"cache": cache}, True) for cache in ["bfloat16", *QUANTISED, *GROUPED]),
        ({"cache": "int4", "rotate": True}, True),
        ({"latent_dim": 64, "q_lens": [1]}, True),
        ({"heads": 15, "q_lens": [1]}, False),
        ({"cache": "float16", "dtype": torch.float16}, False),
    ],
)
def test_which_steps_multiply_in_tiles(amx, form, in_tiles):
    batch = batch_of(**form)
    before = COUNTS.products
    batch.run(amx)
    assert (COUNTS.products > before) == in_tiles


@on_the_model
def test_a_conformance_report_on_the_model_says_so(amx):
    assert Session(Request(), amx).evidence == "emulated"


@on_the_model
@pytest.mark.parametrize("threads", [1, 3])
def test_every_thread_releases_its_tiles(amx, threads):
    torch.set_num_threads(threads)
    prompt, decode = batch_of(kv_lens=[2100], q_lens=[4]), batch_of(heads=4, kv_lens=[2100], q_lens=[1])
    index, weights = whole_numbers(hal.CacheSpec.mla(latent_dim=64, rope_dim=0, dtype="bfloat16"), 16, [2100], [6])
    for call in (
        lambda: prompt.run(amx),
        lambda: decode.run(amx, scores=torch.zeros(1, 1, 2100)),
        lambda: select(amx, index, weights, 9),
    ):
        before = COUNTS.products
        call()
        assert COUNTS.products > before
        assert COUNTS.configured_threads == 0


@on_the_model
@pytest.mark.parametrize("lacking", ["permission", "xcr0", "amx-tile", "amx-bf16"])
def test_avx512_serves_where_there_are_no_tiles(monkeypatch, lacking):
    monkeypatch.delenv("HAL_CPU_ISA", raising=False)
    assert _native.supported_isas()[0] == "amx"
    monkeypatch.setenv("HAL_TILE_MODEL", lacking)
    requests, products = COUNTS.requests, COUNTS.products
    cpu = hal.get_backend("cpu")
    assert cpu.describe()["kernels"] == "C++, avx512_bf16"
    assert_matches_the_reference(cpu, batch_of())
    assert COUNTS.products == products
    assert (COUNTS.requests > requests) == (lacking == "permission")
    monkeypatch.setenv("HAL_CPU_ISA", "amx")
    with pytest.raises(hal.HalError, match=r"HAL_CPU_ISA is 'amx'.*avx512_bf16"):
        hal.get_backend("cpu")


@on_the_model
def test_linux_is_not_asked_for_tiles_when_another_path_is_named(monkeypatch):
    monkeypatch.setenv("HAL_CPU_ISA", "avx512_bf16")
    before = COUNTS.requests
    batch_of().run(hal.get_backend("cpu"))
    assert COUNTS.requests == before
