import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

import hal
from hal_conformance import _formats as formats
from hal_conformance._draw import RULES
from hal_conformance._oracle import Rules, attend


def closed_form(values, keys=None, queries=1, **options):
    extras = {name: torch.tensor([options.pop(name)]) for name in ("sink", "slope") if name in options}
    k, v = (torch.tensor(x, dtype=torch.float64).view(-1, 1, 1) for x in (keys or [0] * len(values), values))
    attention = hal.AttentionSpec(num_heads=1, **options)
    scored = torch.ones(queries, dtype=torch.bool)
    return attend(attention, torch.ones(queries, 1, 1), k, v, extras.get("sink"), extras.get("slope"), scored)


@pytest.mark.parametrize(
    ("options", "out", "lse"),
    [
        ({"values": [0, 1, 2, 3, 4], "queries": 2}, [1.5, 2], math.log(5)),
        ({"values": [0, 1, 2, 3, 4], "queries": 2, "causal": False}, [2, 2], math.log(5)),
        ({"values": [0, 1, 2, 3], "window": 2}, [2.5], math.log(2)),
        ({"values": [1, 3], "keys": [-65536, -65536]}, [2], math.log(2) - 65536),
        ({"values": [0, 1], "keys": [100, 110], "softcap": 50.0}, [0.6424], 49.2297),
        ({"values": [4, 4, 4], "sink": 0.0}, [3], math.log(4)),
        ({"values": [0, 4], "slope": math.log(3)}, [3], math.log(4 / 3)),
        ({"values": [5], "queries": 2}, [0, 5], 0),
        ({"values": []}, [0], -math.inf),
        ({"values": [], "sink": 2.0}, [0], 2),
        ({"values": [], "sink": -2000.0}, [0], -2000),
    ],
)
def test_closed_forms(options, out, lse):
    result = closed_form(**options)
    assert result.out.flatten().tolist() == pytest.approx(out, abs=1e-4)
    assert result.lse[-1].item() == pytest.approx(lse, abs=1e-3)


def test_only_a_query_that_sees_no_key_must_give_exactly_zero():
    tolerance = closed_form([5], queries=2, sink=400.0).out_tolerance.flatten()
    assert tolerance[0] == 0 and 1e-7 < tolerance[1] < 1e-5


def test_scores_are_squared_probabilities_summed_over_queries():
    assert closed_form([0, 0], queries=2).scores.tolist() == [pytest.approx([1.25, 0.25])]


@settings(max_examples=25)
@given(st.integers(1, 200), st.integers(0, 40), st.integers(1, 3), st.none() | st.integers(1, 50), st.booleans())
def test_it_agrees_with_sdpa(queries, earlier, group, window, alibi):
    length, heads = queries + earlier, 2 * group
    q, k, v = torch.randn(queries, heads, 16), torch.randn(length, 2, 16).double(), torch.randn(length, 2, 8).double()
    slopes = torch.rand(heads) if alibi else None
    visible = torch.ones(queries, length, dtype=torch.bool).tril(earlier).triu(earlier - (window or length) + 1)
    # A softmax ignores what is added to a whole row, so a key's position can stand for its distance.
    bias = slopes.double()[:, None, None] * torch.arange(length) if alibi else torch.zeros(length).double()
    inputs = (x.transpose(0, 1).double() for x in (q, k, v))
    sdpa = scaled_dot_product_attention(*inputs, torch.where(visible, bias, -math.inf), enable_gqa=True)
    result = attend(hal.AttentionSpec(num_heads=heads, window=window), q, k, v, slopes=slopes)
    torch.testing.assert_close(result.out, sdpa.transpose(0, 1), rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_tolerance_admits_sdpa_in_that_dtype(dtype):
    q, k, v = (torch.randn(300, 4, 64).mul(1.3).to(dtype) for _ in range(3))
    sdpa = scaled_dot_product_attention(*(x.transpose(0, 1)[None] for x in (q, k, v)), is_causal=True)
    result = attend(hal.AttentionSpec(num_heads=4), q, k.double(), v.double())
    assert ((sdpa[0].transpose(0, 1) - result.out).abs() <= result.out_tolerance).all()


@pytest.mark.parametrize("name", formats.QUANTISED[:4])
def test_the_formats_agree_with_torch(name):
    stored = torch.arange(256, dtype=torch.uint8)
    expected = stored.view(formats.torch_dtype(name)).double()
    torch.testing.assert_close(formats.decode(name, stored), expected, rtol=0, atol=0, equal_nan=True)
    assert formats.grid(name)[[0, -1]].tolist() == [-formats.LARGEST[name], formats.LARGEST[name]]


def test_int4_has_the_even_element_in_the_low_nibble():
    assert formats.decode("int4", torch.tensor([0x7F, 0x81], dtype=torch.uint8)).tolist() == [-1, 7, 1, -8]


@settings(max_examples=40)
@given(st.integers(1, 6), st.integers(0, 12), st.integers(0, 5), st.integers(1, 20), st.sets(st.sampled_from(RULES)))
def test_the_rules_agree_with_their_wording(queries, earlier, first, width, rules):
    """Keys before `first` have expired, so a key's position is not its index."""
    length = first + earlier + queries
    q, k, v = torch.randn(queries, 2, 4), torch.randn(length, 1, 4).double(), torch.randn(length, 1, 3).double()
    ranges = torch.randint(length + 1, (queries, 2)).sort().values if "key_ranges" in rules else None
    mask = torch.randn(queries, 2, width).where(torch.rand(width) < 0.8, -math.inf) if "mask" in rules else None
    indices = torch.rand(queries, length + 1).argsort()[:, :6] - 1 if "top_k" in rules else None
    attention = hal.AttentionSpec(num_heads=2, chunk=5 if "chunk" in rules else None)
    given_rules = Rules(
        torch.arange(first, length), torch.ones(length - first, dtype=torch.bool), ranges, mask, indices
    )
    result = attend(attention, q, k[first:], v[first:], rules=given_rules)
    for query, head in itertools.product(range(queries), range(2)):
        position, weights = length - queries + query, torch.zeros(length).double()
        for key in range(first, position + 1):
            seen = attention.chunk is None or key // 5 == position // 5
            seen &= ranges is None or bool(ranges[query, 0] <= key < ranges[query, 1])
            seen &= indices is None or key in indices[query]
            bias = mask[query, head, key - length] if mask is not None and length - key <= width else 0
            weights[key] = seen * (q[query, head].double() @ k[key, 0] / 2 + bias).exp()
        torch.testing.assert_close(result.out[query, head], (weights @ v[:, 0] / weights.sum()).nan_to_num())
        torch.testing.assert_close(result.lse[query, head], weights.sum().log())
