"""Key ranges against vLLM's masks, written out key by key."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from hal.vllm._ranges import key_ranges


@st.composite
def sequences(draw):
    """Queries, keys, whether it is causal, and images that do not overlap. An image may reach past the keys."""
    keys = draw(st.integers(0, 12))
    edges = sorted(draw(st.sets(st.integers(0, 14), max_size=4)))
    return draw(st.integers(0, keys)), keys, draw(st.booleans()), list(zip(edges[::2], edges[1::2], strict=False))


def sees(query, key, causal, window, images, window_cuts_spans):
    recent = window is None or query - key < window
    ahead = key <= query if causal else window is None or key - query < window
    in_one_image = any(first <= query <= last and first <= key <= last for first, last in images)
    return (recent and ahead) or (in_one_image and (recent or not window_cuts_spans))


@given(st.lists(sequences(), min_size=1, max_size=3), st.none() | st.integers(1, 5), st.booleans())
def test_each_query_gets_exactly_the_keys_that_it_sees(batch, window, cuts):
    q_lens, kv_lens, causal, images = zip(*batch, strict=True)
    lengths = (torch.tensor(each, dtype=torch.int32) for each in (q_lens, kv_lens))
    ranges = key_ranges(*lengths, torch.tensor(causal), window, dict(enumerate(images)), cuts)
    assert [list(range(*pair)) for pair in ranges.tolist()] == [
        [key for key in range(keys) if sees(query, key, is_causal, window, spans, cuts)]
        for queries, keys, is_causal, spans in batch
        for query in range(keys - queries, keys)
    ]
