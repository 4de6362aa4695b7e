"""What a released engine saved imports into the same model, and into no other."""

import msgspec
import pytest
import torch

import hal
import hal.hf
from hal.hf._engine import old_snapshots
from hal.transfer import Snapshot
from tests.hf.tiny import own_logits
from tests.transfer.saved.engines import PROMPT, SPARSE_WAYS, WAYS, file_of, model_for


@pytest.mark.parametrize("way", WAYS)
def test_the_same_model_goes_on_from_it_and_shares_none_of_it(way):
    model, ran = model_for(way), []
    engine, snapshot = hal.hf.Engine(model, memory="1MiB"), Snapshot.load(file_of(way))
    right = own_logits(model, [*PROMPT, 5])[-1].float()
    model.model.embed_tokens.register_forward_pre_hook(lambda module, inputs: ran.append(inputs[0].numel()))
    assert snapshot.model.startswith(("hal.hf:any:", "hal.hf:float16:"))
    assert engine.cache.import_sequence("a", snapshot) == len(PROMPT)
    error = (engine.forward({"a": [5]})[0] - right).norm() / right.norm()
    assert error < {"int4": 0.3, "bfloat16": 0.05, "float16": 0.01}.get(way, 1e-4)
    assert (ran, engine.cache.add("b", PROMPT)) == ([1], 0)


@pytest.mark.parametrize("way", SPARSE_WAYS)
def test_a_sparse_model_goes_on_from_its_index_keys(way):
    model, snapshot = model_for(way), Snapshot.load(file_of(way))
    engine = hal.hf.Engine(model, memory="1MiB")
    engine.cache.import_sequence("a", snapshot, model=snapshot.model)  # a name holds for one release of transformers
    torch.testing.assert_close(engine.forward({"a": [5]})[0], own_logits(model, [*PROMPT, 5])[-1], atol=1e-3, rtol=0)


@pytest.mark.parametrize(("saved", "opened"), [("plain", "bfloat16"), ("bfloat16", "plain"), ("float16", "plain")])
def test_it_moves_between_dtypes(saved, opened):
    engine = hal.hf.Engine(model_for(opened), memory="1MiB")
    assert engine.cache.import_sequence("a", Snapshot.load(file_of(saved))) == len(PROMPT)


@pytest.mark.parametrize(
    ("saved", "opened"),
    [
        ("plain", "steered"),
        ("steered", "plain"),
        ("plain", "stretched"),
        ("stretched", "plain"),
        ("bfloat16", "stretched"),
    ],
)
def test_a_model_that_had_the_same_name_refuses_it(saved, opened):
    engine = hal.hf.Engine(model_for(opened), memory="1MiB")
    with pytest.raises(hal.HalError, match="model differs"):
        engine.cache.import_sequence("a", Snapshot.load(file_of(saved)))


@pytest.mark.parametrize("saved", ["plain", "float16"])
def test_other_weights_refuse_it(saved):
    model = model_for("float16")
    with torch.no_grad():
        model.lm_head.weight[3, 3] += 1
    with pytest.raises(hal.HalError, match="model differs"):
        hal.hf.Engine(model, memory="1MiB").cache.import_sequence("a", Snapshot.load(file_of(saved)))


def test_an_old_name_is_not_taken_on_trust_where_index_keys_have_moved():
    model, snapshot = model_for("qwen4_text"), Snapshot.load(file_of("qwen4_text"))
    renamed = msgspec.structs.replace(snapshot.manifest, model=old_snapshots._old_name(model, "hal.hf:any"))
    snapshot = Snapshot(renamed, snapshot.rows)
    assert hal.hf.Engine(model, memory="1MiB").cache.import_sequence("a", snapshot) == len(PROMPT)
    model.model.rotary_emb.inv_freq /= 4  # the old name missed this
    with pytest.raises(hal.HalError, match="model"):
        hal.hf.Engine(model, memory="1MiB").cache.import_sequence("a", snapshot)
