"""Keys of one model never serve another, and those of the same model do."""

import collections
import functools
import math
import os
import subprocess
import sys
import threading
import types

import numpy as np
import peft
import pytest
import torch
import transformers
from torch.nn.utils import parametrize
from transformers.models.llama import modeling_llama

import hal
import hal.hf
from hal.hf._inspect.observers import records_of
from tests.hf.tiny import own_logits, own_tokens, prompts_of, tiny_model

(PROMPT,) = prompts_of(40)
SCALE = 1.0
settings = types.ModuleType("settings")


def engine_of(model, **options):
    return hal.hf.Engine(model, memory="1MiB", **options)


def exported(engine, prompt=PROMPT, **options):
    hit = engine.cache.add("out", prompt)
    engine.forward({"out": prompt[hit:]})
    snapshot = engine.cache.export_sequence("out", **options)
    engine.cache.free("out")
    return snapshot


def mlp(model):
    return model.model.layers[0].mlp


def steer(model, scale):
    mlp(model).register_forward_hook(lambda module, inputs, output: output * scale())


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self._scale, self.table = 1.0, torch.ones(1)

    def forward(self, weight):
        return weight * self._scale * self.table


class Slotted:
    __slots__ = ("scale",)


class Tagged(torch.Tensor):
    pass


# Each prepares a model, and returns the function that then changes it.


def rope(model, patch):
    return lambda: model.model.rotary_emb.inv_freq.data.div_(4)


def one_row_through_numpy(model, patch):
    row = model.model.embed_tokens.weight.detach().numpy()[PROMPT[7]]
    return lambda: np.negative(row, out=row)


def activation(model, patch):
    return lambda: setattr(mlp(model), "act_fn", torch.nn.Tanh())


def config(model, patch):
    model.config.gain = 1
    steer(model, lambda: model.config.gain)
    return lambda: setattr(model.config, "gain", 3)


def class_forward(model, patch):
    return lambda: patch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, hidden: hidden)


def function_of_the_model(model, patch):
    return lambda: patch.setattr(modeling_llama, "rotate_half", lambda x: x.flip(-1))


def function_of_torch(model, patch):
    return lambda: patch.setattr(torch.nn.functional, "silu", torch.tanh)


def class_of_the_same_name(model, patch):
    def become(factor):
        space = {"Base": modeling_llama.LlamaMLP}
        exec(f"class Mine(Base):\n def forward(self, x): return {factor} * x", space)
        mlp(model).__class__ = space["Mine"]

    become(1)
    return lambda: become(3)


def private_attribute(model, patch):
    parametrize.register_parametrization(mlp(model).up_proj, "weight", scaled := Scaled())
    return lambda: setattr(scaled, "_scale", 3.0)


def tensor_as_attribute(model, patch):
    parametrize.register_parametrization(mlp(model).up_proj, "weight", scaled := Scaled())
    scaled.table = scaled.table.as_subclass(Tagged)
    return lambda: scaled.table.data.mul_(3)


def global_variable(model, patch):
    steer(model, lambda: SCALE)
    return lambda: patch.setitem(globals(), "SCALE", 3.0)


def module_variable(model, patch):
    settings.scale = 1
    steer(model, lambda: settings.scale)
    return lambda: setattr(settings, "scale", 3)


def array_in_a_closure(model, patch):
    scale = np.ones(1)
    steer(model, lambda: float(scale[0]))
    return lambda: scale.fill(3)


def slot_of_an_object(model, patch):
    (holder := Slotted()).scale = 1
    steer(model, lambda: holder.scale)
    return lambda: setattr(holder, "scale", 3)


def hook_for_one_token(model, patch):
    def hook(module, inputs, output):
        output[inputs[0] == PROMPT[7]] *= -1

    return lambda: model.model.embed_tokens.register_forward_hook(hook)


def global_hook(model, patch):
    def hook(module, inputs, output):
        return output * 3 if isinstance(module, modeling_llama.LlamaMLP) else None

    return lambda: patch.setitem(torch.nn.modules.module._global_forward_hooks, -1, hook)


def hook_whose_record_is_read(model, patch):
    saved = {}
    mlp(model).register_forward_hook(lambda module, inputs, output: output + saved.pop("hidden"))

    def save(module, inputs, output):
        saved["hidden"] = output

    first = model.model.embed_tokens.register_forward_hook(save)
    return lambda: (first.remove(), model.model.layers[0].post_attention_layernorm.register_forward_hook(save))


def function_that_a_watching_hook_calls(model, patch):
    see = len

    def hook(module, inputs, output):
        see(output)

    mlp(model).register_forward_hook(hook)

    def change():
        nonlocal see
        see = torch.relu_

    return change


def tally_that_is_read_too(model, patch):
    marks, inner = [], mlp(model).forward

    def forward(hidden):
        if hidden is None:
            marks.append(1)
        return inner(hidden) * (1 + 2 * len(marks))

    mlp(model).forward = forward
    return lambda: marks.append(1)


def own_file_with_a_librarys_name(model, patch):
    patch.setitem(sys.modules, "kernels", kernels := types.ModuleType("kernels"))
    kernels.__file__ = "/home/me/my-packages/kernels.py"
    exec("GAIN = 1\ndef forward(x): return GAIN * x", vars(kernels))
    mlp(model).forward = kernels.forward
    return lambda: setattr(kernels, "GAIN", 3)


def environment(model, patch):
    steer(model, lambda: int(os.getenv("GAIN", "1")))
    return lambda: patch.setenv("GAIN", "3")


def attribute_of_a_weight(model, patch):
    (weight := mlp(model).up_proj.weight).gain = 1
    steer(model, lambda: weight.gain)
    return lambda: setattr(weight, "gain", 3)


CHANGES = [
    *(hook_whose_record_is_read, function_that_a_watching_hook_calls, tally_that_is_read_too),
    *(own_file_with_a_librarys_name, environment, attribute_of_a_weight),
    *(rope, one_row_through_numpy, activation, config, class_forward, function_of_the_model, function_of_torch),
    *(class_of_the_same_name, private_attribute, tensor_as_attribute, global_variable, module_variable),
    *(array_in_a_closure, slot_of_an_object, hook_for_one_token, global_hook),
]


@pytest.mark.parametrize("prepare", CHANGES)
def test_nothing_from_before_a_change_is_used_after_it(prepare, monkeypatch, tmp_path):
    model = tiny_model("llama")
    change = prepare(model, monkeypatch)
    engine = engine_of(model, prefix_store=tmp_path)
    snapshot = exported(engine)
    engine.cache.flush()
    assert engine.cache.add("held", PROMPT) == 32
    stream, before = engine.stream([PROMPT], 5), own_logits(model, PROMPT)
    _, first = next(stream)
    change()
    assert not torch.allclose(own_logits(model, PROMPT), before, atol=1e-2)
    assert engine.cache.add("new", PROMPT) == 0
    assert [[token for _, token in stream]] == own_tokens(model, [[*PROMPT, first]], 4)
    with pytest.raises(hal.HalError, match="The model has changed"):
        engine.forward({"held": PROMPT[32:]})
    with pytest.raises(hal.HalError, match="model differs"):
        engine.cache.import_sequence("imported", snapshot)


def test_a_write_in_the_middle_of_a_step_leaves_no_prefix_and_no_name(tmp_path):
    model = tiny_model("llama")
    engine = engine_of(model, prefix_store=tmp_path)
    engine.cache.add("a", PROMPT)
    engine.forward({"a": PROMPT}, after_layer=lambda _: mlp(model).up_proj.weight.data.neg_() if _ == 0 else None)
    engine.cache.flush()
    assert (
        engine.cache.add("b", PROMPT) == engine_of(tiny_model("llama"), prefix_store=tmp_path).cache.add(0, PROMPT) == 0
    )
    with pytest.raises(hal.HalError, match="cannot be named"):
        engine.cache.export_sequence("a")


def test_a_hook_that_changes_its_own_state_generates_as_in_transformers_and_shares_nothing():
    model, calls = tiny_model("llama"), [0]

    def scale():
        calls[0] += 1
        return calls[0]

    engine, right = engine_of(model), []
    steer(model, scale)
    for start in (0, 3):
        calls[0] = start
        right += own_tokens(model, [PROMPT], 4)
        calls[0] = start
        assert [token for _, token in engine.stream([PROMPT], 4)] == right[-1]
    assert right[0] != right[1] and engine.cache.stats().hit_tokens == 0


def test_autocast_and_training_change_neither_keys_nor_name():
    model = tiny_model("llama", attention_dropout=0.5)
    engine = engine_of(model)
    plain = exported(engine_of(model))
    with torch.autocast("cpu", torch.bfloat16):
        cast = exported(engine_of(model.train()))
    assert cast.model == plain.model and cast.rows[1]["key"].equal(plain.rows[1]["key"])
    assert engine.cache.import_sequence("a", cast) == 40


class Counter:
    def __init__(self):
        self.tokens, self.seen = 0, []

    def __call__(self, module, inputs, output):
        self.tokens += inputs[0].numel()

    def record(self, module, inputs):
        self.seen.extend(inputs[0].flatten().tolist())


def test_hooks_that_only_watch_are_told_from_those_that_may_act():
    seen, counts, total, vectors = [], collections.Counter(), 0, [torch.ones(1)]

    def counting(module, inputs, output):
        nonlocal total
        tokens = int(inputs[0].shape[-1]) if inputs else len(output)
        total += tokens
        if tokens > 1:
            counts["prompt"] += tokens

    def in_place(module, inputs, output):
        output += 1

    def through_an_index(module, inputs, output):
        output[0] = 0

    def through_an_alias(module, inputs, output):
        first = output[0]
        first *= 2

    def sometimes(module, inputs, output):
        if seen:
            return output + 1
        return None

    watching = [counting, Counter(), Counter().record, lambda m, i: seen.append(len(i[0][0]))]
    watching.append(functools.partial(lambda into, m, i, o: into.append(o.detach().clone()), seen))
    acting = [in_place, through_an_index, through_an_alias, sometimes, print, lambda m, i, o: vectors[0].add(o)]
    acting += [lambda m, i, o: seen.append(o.zero_()), lambda m, i, o: seen.append(torch.relu_(o))]
    acting += [lambda m, i, o: seen.append(1) or o * 2, lambda m, i, kwargs: kwargs.update(scale=2)]
    acting += [lambda m, i, o: o * 2 if seen else None, lambda m, i, o: (o if seen else seen).add(1)]

    def looping(module, args, kwargs):
        count = 0
        for each in args:
            if torch.is_tensor(each):
                count += each.numel()
        ids = kwargs.get("input_ids")
        counts[type(module).__name__] += count + (0 if ids is None else ids.shape[1])

    def note(count):
        seen.append(count)

    def in_a_loop(module, inputs, output):
        last = 0
        for each in inputs:
            last += 1
            last = each

    def when_it_fails(module, inputs, output):
        try:
            seen.append(inputs[3])
        except IndexError:
            return output * 2

    def by_its_record(module, inputs, output):
        counts["last"] = output
        counts["last"] *= 2

    watching += [looping, lambda m, a, k: seen.append((a[0] if a else k["input_ids"]).numel())]
    watching += [lambda m, a: note(sum(x.numel() for x in a)), lambda m, a: seen.extend([len(x) for x in a if x.ndim])]
    watching += [lambda m, a, o: seen.append(o.logits.shape[1] or None), lambda *a: seen.append(math.prod(a[2].shape))]
    acting += [in_a_loop, when_it_fails, by_its_record, lambda m, i, o: in_place(m, i, o)]
    acting += [lambda m, i: seen.append([x.zero_() for x in i]), lambda m, i, o: (seen and o) or None]
    assert [each for each in watching if records_of(each) is None] == []
    assert [each for each in acting if records_of(each) is not None] == []


def test_a_hook_that_counts_tokens_costs_no_hit(tmp_path):
    model, ran = tiny_model("llama"), []
    engine = engine_of(model, prefix_store=tmp_path)
    engine.generate([PROMPT], 1)
    engine.cache.flush()
    model.model.embed_tokens.register_forward_hook(lambda module, inputs, output: ran.append(output.shape[1]))
    for each in (engine, engine, engine_of(model, prefix_store=tmp_path)):
        ran.clear()
        list(each.stream([PROMPT], 3))
        assert ran == [8, 1, 1]


def test_a_forward_that_counts_tokens_costs_no_hit():
    model, ran, calls, totals = tiny_model("llama"), [], 0, {"tokens": 0}
    inner = model.model.embed_tokens.forward

    def counting(ids):
        nonlocal calls
        calls += 1
        totals["tokens"] += ids.numel()
        ran.append(ids.numel())
        return inner(ids)

    model.model.embed_tokens.forward = counting
    engine = engine_of(model)
    ran.clear()
    assert engine.generate([PROMPT], 2) == engine.generate([PROMPT], 2)
    assert ran == [40, 1, 8, 1]


def test_the_models_own_generate_does_not_rename_it():
    model = tiny_model("llama")
    before = exported(engine_of(model)).model
    own_tokens(model, [PROMPT], 2, cache_implementation="static", output_hidden_states=True)
    assert exported(engine_of(model)).model == before


def test_a_model_may_hold_its_own_engine():
    model = tiny_model("llama")
    model.engine = engine_of(model)
    model.engine.generate([PROMPT], 2)
    assert model.engine.cache.add("a", PROMPT) == 32


def test_a_model_that_cannot_be_named_shares_nothing_and_says_so(tmp_path):
    model, state = tiny_model("llama"), threading.local()
    state.scale = 1
    steer(model, lambda: state.scale)
    with pytest.warns(UserWarning, match="cannot be named, as it uses a _local object"):
        engine = engine_of(model, prefix_store=tmp_path)
        for state.scale in (1, 3):
            assert engine.generate([PROMPT], 4) == own_tokens(model, [PROMPT], 4)
    engine.cache.flush()
    assert engine.cache.stats().hit_tokens == 0
    assert not any(path.stat().st_size > 4096 for path in tmp_path.rglob("*") if path.is_file())
    with pytest.raises(hal.HalError, match="cannot be named"):
        exported(engine_of(model))
    assert engine_of(model).cache.import_sequence("a", exported(engine_of(model), model="mine"), model="mine") == 40


@pytest.mark.parametrize("read", [lambda path: torch.load(path), lambda path: len(path.read_bytes()) / 1000])
def test_a_model_that_reads_a_file_keeps_no_prefix(read, tmp_path):
    model, path = tiny_model("llama"), tmp_path / "gain"
    torch.save(1, path)
    steer(model, lambda: read(path))
    engine = engine_of(model)
    engine.generate([PROMPT], 1)
    assert engine.cache.add("a", PROMPT) == 0


def test_weights_on_disk_are_read_too(tmp_path):
    def offloaded(name, factor):
        model = tiny_model("llama")
        model.model.layers[1].self_attn.k_proj.weight.data *= factor
        model.save_pretrained(tmp_path / name)
        places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb"], "cpu")
        places |= {"lm_head": "cpu", "model.layers.1": "disk"}
        loaded = type(model).from_pretrained(tmp_path / name, device_map=places, offload_folder=tmp_path / "offload")
        engine = engine_of(loaded, prefix_store=tmp_path / "store")
        assert engine.generate([PROMPT], 3) == own_tokens(model, [PROMPT], 3)
        engine.cache.flush()
        return engine.cache.stats().hit_tokens

    assert [offloaded("a", 1), offloaded("b", -1), offloaded("c", 1)] == [0, 0, 32]


def names_of(folder):
    def load():
        return transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/model")

    models = load(), torch.compile(load(), backend="eager"), peft.PeftModel.from_pretrained(load(), f"{folder}/lora")
    return [exported(engine_of(model)).model for model in models]


@pytest.mark.full
def test_a_checkpoint_has_one_name_in_every_process(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "model")
    lora = peft.LoraConfig(target_modules=["q_proj", "k_proj", "v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(tiny_model("llama"), lora).eval()
    adapted.save_pretrained(tmp_path / "lora")
    program = "import sys; from tests.hf.inspect.test_identity import names_of; print(*names_of(sys.argv[1]))"
    theirs = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True, check=True)
    plain, compiled, with_lora = names_of(tmp_path)
    assert theirs.stdout.split() == [plain, compiled, with_lora]
    assert plain == compiled != with_lora == exported(engine_of(adapted)).model


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cache_moves_between_dtypes_of_one_checkpoint_alone(dtype, tmp_path):
    wide = tiny_model("llama", max_position_embeddings=4096)
    wide.save_pretrained(tmp_path)
    narrow = type(wide).from_pretrained(tmp_path, dtype=dtype)
    for source, target in ((wide, narrow), (narrow, wide)):
        engine = engine_of(target)
        assert engine.cache.import_sequence("a", exported(engine_of(source))) == 40
        assert engine.cache.add("b", PROMPT) == 0
    snapshot = exported(engine_of(narrow))
    mlp(wide).up_proj.weight.data[0, 0] += 1
    for other in (torch.float32, torch.float16, torch.bfloat16):
        with pytest.raises(hal.HalError, match="model differs"):
            engine_of(wide.to(other)).cache.import_sequence("a", snapshot)


def test_rounded_frequencies_refuse_a_request_that_is_long_enough_to_feel_them():
    source, cast = engine_of(tiny_model("llama")), engine_of(tiny_model("llama").bfloat16())
    assert cast.cache.import_sequence("short", exported(source)) == 40
    with pytest.raises(hal.HalError, match="model differs"):
        cast.cache.import_sequence("long", exported(source, PROMPT * 20))


@pytest.mark.parametrize("has_store", [False, True])
@pytest.mark.parametrize("name", [None, "mine"])
def test_a_request_that_is_taken_on_trust_never_becomes_a_prefix(name, has_store, tmp_path):
    options = {"prefix_store": tmp_path} if has_store else {}
    engine, further = (engine_of(tiny_model("llama"), **options) for _ in range(2))
    plain = hal.KVCache([(each.spec, hal.AttentionSpec(num_heads=4)) for each in engine.cache.layers], "1MiB")
    plain.add("a", PROMPT)
    with plain.step({"a": PROMPT}) as step:
        for layer in range(2):
            step.attend(layer, torch.ones(40, 4, 16), *torch.ones(2, 40, 2, 16))
    engine.cache.import_sequence("a", plain.export_sequence("a", model=name), model=name)
    engine.forward({"a": PROMPT})
    engine.cache.flush()
    further.cache.import_sequence("a", engine.cache.export_sequence("a"))
    assert engine.cache.add("b", PROMPT * 2) == further.cache.add("b", PROMPT * 2) == 0


@pytest.mark.parametrize("kv_dtype", [None, "int8", "int4", "fp8"])
@pytest.mark.filterwarnings("ignore:With a cache in")
def test_a_hooked_models_snapshot_with_an_earlier_releases_name_is_judged_by_its_rows(kv_dtype):
    def engine(gain):
        model = tiny_model("llama")
        model.model.layers[1].self_attn.v_proj.register_forward_hook(lambda _, __, values: gain * values)
        return engine_of(model, kv_dtype=kv_dtype)

    snapshot = exported(engine(2), model="hal.hf:any:0")
    assert engine(2).cache.import_sequence("a", snapshot) == 40
    with pytest.raises(hal.HalError, match="model differs"):
        engine(2.2).cache.import_sequence("a", snapshot)


def test_a_request_of_the_same_model_becomes_a_prefix():
    engine = engine_of(tiny_model("llama"))
    engine.cache.import_sequence("a", exported(engine_of(tiny_model("llama"))))
    assert engine.cache.add("b", PROMPT) == 32


def test_the_weights_are_read_once_in_generate_and_never_if_they_are_frozen(monkeypatch):
    reads, model = [], tiny_model("llama")
    monkeypatch.setattr("hal.hf._inspect.identity.checksums", lambda tensors: reads.append(1) or [])
    engine_of(model).generate([PROMPT, PROMPT[1:]], 5)
    list(engine_of(model, frozen=True).stream([PROMPT], 5))
    hal.hf.generate(model, [PROMPT], 5)
    assert len(reads) == 1


def test_a_devices_error_reaches_the_caller_and_nothing_is_stored(monkeypatch):
    def flagged(self):
        raise hal.HalError("A block id is out of range.")

    engine = engine_of(tiny_model("llama"))
    engine.cache.add("a", PROMPT)
    with monkeypatch.context() as patch:
        patch.setattr(type(engine.cache.backend), "check_errors", flagged)
        for call in (lambda: engine.generate([PROMPT], 2), lambda: engine.forward({"a": PROMPT})):
            with pytest.raises(hal.HalError, match="block id"):
                call()
    assert engine.cache.length("a") == engine.cache.add("b", PROMPT) == 0
