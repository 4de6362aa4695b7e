"""Documents that are packed into one row get the results that they get alone."""

import pytest
import torch
import transformers

import hal
import hal.hf
from tests.hf.tiny import SIZES, on_kv_hal, own_logits, prompts_of, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

DOCUMENTS = prompts_of(7, 1, 27)
PACKED = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)(
    [{"input_ids": each} for each in DOCUMENTS]
)
BOUNDS = "cu_seq_lens_q", "cu_seq_lens_k"
WAYS = {"bounds": BOUNDS, "seq_idx": ["seq_idx"], "positions": ["position_ids"], "all": list(PACKED)}


def stated(way):
    return {name: PACKED[name] for name in ("input_ids", *WAYS[way])}


def close(ours, right):
    torch.testing.assert_close(ours, right, atol=3e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "llama4_text", "deepseek_v3"])
def test_decoders_with_any_cache(family):
    model = tiny_model(family, **({"attn_temperature_tuning": False} if family == "llama4_text" else {}))
    ours, right = on_kv_hal(model), torch.cat([own_logits(model, each) for each in DOCUMENTS])
    for way in WAYS.keys() - ({"positions"} if family == "llama4_text" else set()):  # it keeps those from attention
        caches = None, transformers.StaticCache(ours.config, 50), hal.hf.PagedCache(ours)
        for options in ({"use_cache": False}, *({"past_key_values": cache} for cache in caches)):
            close(ours(**stated(way), **options).logits[0], right)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("paged", [False, True])
def test_a_document_goes_on_in_a_later_step(family, paged):
    model, ids = tiny_model(family), PACKED["input_ids"]
    ours = on_kv_hal(model)
    cache = hal.hf.PagedCache(ours, block_size=4) if paged else transformers.DynamicCache(config=ours.config)

    def step(begin, end, queries, keys):
        bounds = dict(zip(BOUNDS, map(torch.tensor, (queries, keys)), strict=True))
        return ours(ids[:, begin:end], past_key_values=cache, **bounds).logits[0]

    step(0, 12, [0, 7, 8, 12], [0, 7, 8, 12])
    logits = [step(12, 34, [0, 0, 22], [0, 8, 34]), step(34, 35, [0, 1], [8, 35])]
    close(torch.cat(logits), own_logits(model, DOCUMENTS[2])[4:])
    with pytest.raises(hal.HalError, match="counts the cached keys too"):
        step(0, 8, [0, 7, 8], [0, 7, 8])


def test_with_padding_several_rows_or_a_mask():
    model = tiny_model("llama")
    ours, ids = on_kv_hal(model), torch.tensor([DOCUMENTS[0] + DOCUMENTS[2], [0] * 6 + DOCUMENTS[2] + DOCUMENTS[1]])
    right = torch.cat([own_logits(model, DOCUMENTS[index]) for index in (0, 2, 2, 1)])
    causal = torch.ones(34, 34).tril().bool() & ids.ne(0)[:, None, None]
    for mask, bounds in [
        (ids.ne(0), [0, 7, 34, 61, 62]),
        (ids.ne(0), [0, 7, 34, 67, 68]),
        (causal, [0, 7, 34, 67, 68]),
    ]:
        close(ours(ids, attention_mask=mask, **dict.fromkeys(BOUNDS, torch.tensor(bounds))).logits[ids.ne(0)], right)


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_encoders(family):
    sizes = {name: SIZES[name] for name in ("vocab_size", "hidden_size", "intermediate_size", "initializer_range")}
    config = transformers.AutoConfig.for_model(
        family, **sizes, num_attention_heads=4, num_hidden_layers=2, pad_token_id=0, local_attention=8
    )
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    right = torch.cat([model(torch.tensor([each])).last_hidden_state for each in DOCUMENTS], 1)
    for way in ("bounds", "seq_idx"):
        close(on_kv_hal(model)(**stated(way), position_ids=PACKED["position_ids"]).last_hidden_state, right)


@pytest.mark.parametrize(
    "wrong",
    [
        {"cu_seq_lens_q": torch.tensor([0, 7, 35])},
        dict.fromkeys(BOUNDS, (0, 7, 35)),
        dict.fromkeys(BOUNDS, torch.tensor([0, 9, 7, 35])),
        dict.fromkeys(BOUNDS, torch.tensor([0, 7, 30])),
        {"seq_idx": torch.zeros(1, 5)},
    ],
)
def test_bounds_that_do_not_fit_are_refused(wrong):
    with pytest.raises(hal.HalError, match=next(iter(wrong))):
        on_kv_hal(tiny_model("llama"))(PACKED["input_ids"], **wrong)
