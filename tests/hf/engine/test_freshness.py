"""A prefix never outlives what made it."""

import threading

import pytest
import torch

import hal
import hal.hf
from hal.transfer import export_kv
from tests.hf.tiny import own_logits, own_tokens, prompts_of, tiny_model

(PROMPT,) = prompts_of(40)


def new_weights(model):
    model.load_state_dict({name: weight.flip(0) for name, weight in model.state_dict().items()})


def switch_on(model):
    model.model.layers[0].self_attn.k_proj.on = True


def switch_outside(model):
    model.model.layers[0].self_attn.k_proj.outside[0] = True


def write_unseen(model):
    model.model.layers[1].self_attn.k_proj.weight.data[1:].neg_()


def add_hook(model):
    model.model.layers[0].register_forward_hook(lambda _, __, output: output.roll(1, -1))


def switchable_model():
    model = tiny_model("llama")
    projection = model.model.layers[0].self_attn.k_proj
    projection.on, projection.outside = False, [False]
    projection.register_forward_hook(lambda module, _, keys: -keys if module.on or module.outside[0] else keys)
    return model


@pytest.fixture(params=[new_weights, switch_on, switch_outside, write_unseen, add_hook])
def change(request):
    return request.param


def test_generate_and_add_drop_stale_prefixes(change):
    model = switchable_model()
    generating, stepping = (hal.hf.Engine(model, memory="1MiB") for _ in range(2))
    before = generating.generate([PROMPT], 4)
    stepping.generate([PROMPT], 1)
    change(model)
    assert before != generating.generate([PROMPT], 4) == own_tokens(model, [PROMPT], 4)
    assert stepping.cache.add("a", PROMPT) == 0
    torch.testing.assert_close(stepping.forward({"a": PROMPT})[0], own_logits(model, PROMPT)[-1], atol=1e-4, rtol=0)
    assert stepping.cache.add("b", PROMPT) == 32


def test_forward_refuses_a_hit_that_was_taken_before_the_change(change):
    model = switchable_model()
    engine = hal.hf.Engine(model, memory="1MiB")
    engine.generate([PROMPT], 1)
    hit = engine.cache.add("a", PROMPT)
    engine.cache.fork("a", "child")
    change(model)
    for request in ("a", "child"):
        with pytest.raises(hal.HalError, match="Free the request, and add it again"):
            engine.forward({request: PROMPT[hit:]})
    engine.cache.free("a")
    assert engine.cache.add("a", PROMPT) == 0


def test_an_import_shares_no_stale_prefix():
    model = switchable_model()
    sender, receiver = (hal.hf.Engine(model, memory="1MiB") for _ in range(2))
    receiver.generate([PROMPT], 1)
    switch_outside(model)
    sender.cache.add("a", PROMPT[:-1])
    sender.forward({"a": PROMPT[:-1]})
    receiver.cache.import_sequence("a", sender.cache.export_sequence("a"))
    logits = receiver.forward({"a": PROMPT[-1:]})
    torch.testing.assert_close(logits[0], own_logits(model, PROMPT)[-1], atol=1e-4, rtol=0)


def test_a_stream_runs_its_tokens_again_after_a_switch():
    model = switchable_model()
    stream = hal.hf.Engine(model).stream([PROMPT], 6)
    first = [next(stream)[1] for _ in range(2)]
    switch_on(model)
    assert [[token for _, token in stream]] == own_tokens(model, [PROMPT + first], 4)


def test_each_adapter_label_keeps_its_own_prefixes():
    model = switchable_model()
    engine, projection = hal.hf.Engine(model), model.model.layers[0].self_attn.k_proj
    for projection.on in (False, True, False, True):
        assert engine.generate([PROMPT], 3, adapter=str(projection.on)) == own_tokens(model, [PROMPT], 3)
    assert engine.cache.stats().hit_tokens == 2 * 32


def fail(values):
    raise ZeroDivisionError


def spoil_one_token(values):
    return values.index_fill(1, torch.tensor([2]), torch.nan)


@pytest.mark.parametrize(("fault", "error"), [(fail, ZeroDivisionError), (spoil_one_token, hal.HalError)])
def test_a_failed_step_leaves_nothing_to_hit(fault, error):
    # The window keeps the NaN from the last token's logits.
    model, faults = tiny_model("mistral"), [fault]
    projection = model.model.layers[1].self_attn.v_proj
    engine = hal.hf.Engine(model)
    projection.register_forward_hook(lambda _, __, out: faults.pop()(out) if faults and out.shape[1] == 40 else out)
    with pytest.raises(error):
        engine.generate([PROMPT], 1)
    assert engine.cache.stats().cached_blocks == engine.cache.stats().used_blocks == 0
    assert engine.generate([PROMPT[:20]], 3) == own_tokens(model, [PROMPT[:20]], 3)


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
@pytest.mark.parametrize("in_thread", [True, False])
def test_the_models_own_forward_works_in_the_middle_of_a_step(family, in_thread):
    model, seen = tiny_model(family).train(), []
    engine, right = hal.hf.Engine(model, memory="1MiB"), own_logits(model, PROMPT)

    def own():
        seen.append((own_logits(model, PROMPT), model.training, model.config._attn_implementation))

    def in_another_thread():
        thread = threading.Thread(target=own)
        thread.start()
        thread.join()

    engine.cache.add("a", PROMPT)
    ours = engine.forward({"a": PROMPT}, after_layer=lambda _: in_another_thread() if in_thread else own())
    torch.testing.assert_close(ours[0], right[-1], atol=1e-4, rtol=0)
    assert [(logits.equal(right), *rest) for logits, *rest in seen] == [(True, True, "eager")] * 2


def stored_hits(model, folder, **options):
    """The tokens that a new engine finds in the store. It leaves its own there."""
    engine = hal.hf.Engine(model, memory="1MiB", prefix_store=folder, **options)
    assert engine.generate([PROMPT], 3) == own_tokens(model, [PROMPT], 3)
    engine.cache.flush()
    return engine.cache.stats().tiers["store"].hit_tokens


def test_a_store_is_hit_by_the_same_model_alone(tmp_path, change):
    hal.hf.generate(switchable_model(), [PROMPT], 1, prefix_store=tmp_path)
    model = switchable_model()
    running = hal.hf.Engine(model, memory="1MiB", prefix_store=tmp_path, block_size=8, backend="reference")
    assert running.cache.add("a", PROMPT) == 32
    change(model)
    assert stored_hits(model, tmp_path) == 0
    assert running.generate([PROMPT], 3) == own_tokens(model, [PROMPT], 3)
    assert running.cache.stats().tiers["store"].hit_tokens == 2 * 32


def test_a_store_serves_a_hybrid_that_was_saved_and_loaded(tmp_path):
    model = tiny_model("lfm2")
    assert stored_hits(model, tmp_path / "store") == 0
    model.save_pretrained(tmp_path / "model")
    assert stored_hits(type(model).from_pretrained(tmp_path / "model"), tmp_path / "store") == 32


def test_a_change_in_a_closure_renames_the_model(tmp_path):
    model, sign = tiny_model("llama"), [1]
    projection = model.model.layers[0].self_attn.k_proj
    projection.forward = lambda states: sign[0] * states @ projection.weight.T
    engine = hal.hf.Engine(model, memory="1MiB", prefix_store=tmp_path)
    for sign[0] in (1, -1):
        assert engine.generate([PROMPT], 3) == own_tokens(model, [PROMPT], 3)
        engine.cache.flush()


def test_snapshots_are_stamped_with_the_model():
    model, other = tiny_model("llama"), tiny_model("llama")
    new_weights(other)
    sender, wrong = (hal.hf.Engine(each, memory="1MiB") for each in (model, other))
    narrower = hal.hf.Engine(tiny_model("llama").bfloat16(), memory="1MiB")
    sender.cache.add("a", PROMPT)
    sender.forward({"a": PROMPT})
    assert narrower.cache.import_sequence("a", sender.cache.export_sequence("a")) == 40
    with pytest.raises(hal.HalError, match="model differs"):
        wrong.cache.import_sequence("a", sender.cache.export_sequence("a"))
    named = sender.cache.export_sequence("a", model="the sender's own name")
    with pytest.raises(hal.HalError, match="model differs"):
        wrong.cache.import_sequence("a", named)
    assert wrong.cache.import_sequence("a", named, model=named.model) == 40
    new_weights(model)
    with pytest.raises(hal.HalError, match="The model has changed"):
        sender.cache.export_sequence("a")


def test_a_switch_that_only_some_tokens_feel_drops_the_prefixes():
    model = tiny_model("llama")
    projection = model.model.layers[0].self_attn.v_proj
    projection.on = False
    projection.register_forward_hook(lambda module, _, out: -out if module.on and out.shape[1] > 1 else out)
    engine = hal.hf.Engine(model)
    engine.generate([PROMPT], 1)
    projection.on = True
    assert engine.cache.add("a", PROMPT) == 0


def test_attention_settings_that_change_after_the_proof_are_refused():
    model = tiny_model("llama")
    engine = hal.hf.Engine(model)
    model.model.layers[0].self_attn.scaling *= 3
    with pytest.raises(hal.UnsupportedError, match="new Engine"):
        engine.generate([PROMPT], 1)


@pytest.mark.parametrize("change", [lambda model: model.half(), lambda model: setattr(model.config, "pad_token_id", 7)])
def test_a_snapshot_moves_between_engines_whose_models_differ_only_in_how_they_were_loaded(change):
    sender, other = hal.hf.Engine(tiny_model("llama")), tiny_model("llama")
    change(other)
    sender.cache.add("a", PROMPT)
    sender.forward({"a": PROMPT})
    assert hal.hf.Engine(other).cache.import_sequence("a", sender.cache.export_sequence("a")) == 40


def test_a_released_snapshot_with_the_layers_that_share_keys_still_opens():
    model = tiny_model("gemma4_text")
    engine = hal.hf.Engine(model)
    cache, layers = engine.cache, [layer.stored_in for layer in engine._pool_config.info.layers]
    cache.add("a", PROMPT)
    engine.forward({"a": PROMPT[:-1]})
    every_layer = [cache.layers[index] for index in layers], [cache.slots("a", index) for index in layers]
    snapshot = export_kv(cache.backend, *every_layer)
    assert len(snapshot.layers) > len(cache.layers)
    cache.import_sequence("b", snapshot)
    torch.testing.assert_close(*engine.forward({"a": PROMPT[-1:], "b": PROMPT[-1:]}))


@pytest.mark.parametrize("prompt", [range(10**10), range(10**20)])
def test_an_absurd_prompt_is_refused_at_once(prompt):
    with pytest.raises(hal.HalError, match="limit"):
        hal.hf.Engine(tiny_model("llama")).generate([prompt])


def test_the_store_shows_the_models_name_and_its_counters_outlast_a_pool(tmp_path, monkeypatch):
    monkeypatch.setattr("hal.hf._engine._SMALLEST_DEFAULT_POOL", 1 << 16)
    (model := switchable_model()).name_or_path = "org/tiny"
    engine = hal.hf.Engine(model, prefix_store=tmp_path)
    engine.generate([[1] * 17], 1)
    first = engine.cache
    engine.generate([[number] * 33 for number in range(2, 42)], 1)
    engine.cache.flush()
    assert engine.cache is not first
    assert engine.cache.stats().store.records_written == len([*tmp_path.glob("*/records/*/*")]) >= 81
    assert all('"model":"org/tiny"' in path.read_text() for path in tmp_path.glob("*/groups/*/*"))
