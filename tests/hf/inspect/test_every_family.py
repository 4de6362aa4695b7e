"""Every causal model that transformers has is right or refused. Those in families.txt must run."""

import contextlib
import re
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import hal
import hal.hf
from tests.hf.inspect.shrinking import shrunk_config, shrunk_model
from tests.hf.tiny import assert_the_plan_is_what_it_allocates, own_tokens, prompts_of

MUST_RUN = set(Path(__file__).with_name("families.txt").read_text().split())
MANUAL = (Path(__file__).parents[3] / "docs/engine.md").read_text()
REFUSED = set(re.findall(r"`([\w-]+)`", MANUAL.partition("### Refused families")[2]))
PLAIN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "mlp"}


def is_hybrid_or_sparse(family):
    with contextlib.suppress(Exception):  # some have no default config, or several text configs
        return bool(set(transformers.AutoConfig.for_model(family).get_text_config().layer_types) - PLAIN_LAYERS)
    return False


@pytest.mark.full
@pytest.mark.parametrize("family", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_it_is_right_or_refused(family):
    prompts = prompts_of(45, 3, 20)
    with warnings.catch_warnings(action="ignore"):
        try:
            model = shrunk_model(family)
            right = own_tokens(model, prompts, 6)
        except Exception as error:
            if family in MUST_RUN | REFUSED or is_hybrid_or_sparse(family):
                raise
            pytest.skip(f"no tiny model: {type(error).__name__}")
        # A family that is newer than both lists may go either way.
        with contextlib.suppress(*() if family in MUST_RUN else (hal.UnsupportedError,)):
            engine = hal.hf.Engine(model, memory="4MiB", max_batch_tokens=17, frozen=True)
            assert engine.generate(prompts, 6) == right
            if family in MUST_RUN:
                assert_the_plan_is_what_it_allocates(model, engine)
            assert family not in REFUSED, "it runs now, so move it from docs/engine.md to families.txt"
        model.set_attn_implementation("kv_hal")
        with contextlib.suppress(*() if family in MUST_RUN else (hal.UnsupportedError,)):
            assert own_tokens(model, prompts[2:], 6) == right[2:]


@pytest.mark.full
@pytest.mark.parametrize("family", ["glm5_next", "hy_v4_vl", "mistral_large4"])
def test_a_sparse_model_that_comes_only_with_a_vision_tower(family):
    torch.manual_seed(0)
    config, prompts = shrunk_config(transformers.AutoConfig.for_model(family)), prompts_of(45, 3, 20)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    model.generation_config = transformers.GenerationConfig(pad_token_id=0)
    engine = hal.hf.Engine(model, memory="4MiB", max_batch_tokens=17, frozen=True)
    assert engine.generate(prompts, 6) == own_tokens(model, prompts, 6)
    assert_the_plan_is_what_it_allocates(model, engine)
