"""A format is one record: formats that only this file defines work throughout, and nothing else knows a name."""

import ast
import dataclasses
import json
from pathlib import Path

import pytest
import torch

import hal
import hal.transfer
from hal._cli import main
from hal._core.formats import FORMATS, Format, Part
from hal_backends.reference._backend import FullReferenceBackend

ROOT = Path(hal.__file__).parent
E4M3, BF16, FP32 = map(Format.named, ("fp8", "bf16", "fp32"))
NVFP4 = Format.named("nvfp4")
HALVES = dataclasses.replace(NVFP4.parts[0], group=32, scale=E4M3, refit=None)
RECORDS = (
    dataclasses.replace(NVFP4, name="two_scales", compared=True),
    Format("grouped", parts=(HALVES,), aliases=("groups",)),
    Format("mixed", parts=(Part(E4M3, 48, group=24, scale=FP32, fit=lambda largest: largest / 448), Part(BF16, 16))),
    dataclasses.replace(Format.named("int8"), name="short_scale", token_scale="bfloat16", compared=False),
)
# For rows of 64: the bytes with any token scale, and the most relative error.
EXPECTED = {"two_scales": (36, 0.12), "grouped": (34, 0.14), "mixed": (88, 0.03), "short_scale": (66, 0.01)}


@pytest.fixture(autouse=True)
def backend(monkeypatch):
    assert FullReferenceBackend.capabilities.dtypes == Format.names()
    for record in RECORDS:
        monkeypatch.setitem(FORMATS, record.name, record)
    declared = dataclasses.replace(FullReferenceBackend.capabilities, dtypes=Format.names())
    monkeypatch.setattr(FullReferenceBackend, "capabilities", declared)
    return FullReferenceBackend()


def spec_in(name, **options):
    return hal.CacheSpec(num_kv_heads=2, head_dim=64, block_size=4, dtype=name, **options)


def rows(count=6):
    return torch.randn(2, count, 2, 64, generator=torch.Generator().manual_seed(0))


def error(found, exact):
    return float((torch.stack(tuple(found)) - exact).norm() / exact.norm())


def written(backend, spec, **scales):
    layer = backend.allocate(spec, 3, **scales)
    backend.write(layer, *rows(), range(6))
    return layer


@pytest.mark.parametrize("options", [{}, {"rotate": True, "layout": "HND"}])
@pytest.mark.parametrize("name", EXPECTED)
def test_rows_are_sized_written_and_read(backend, name, options):
    spec, (row_bytes, most) = spec_in(name, **options), EXPECTED[name]
    assert hal.CacheSpec.from_json(spec.to_json()) == spec
    layer = written(backend, spec)
    assert sum(tensor.nbytes for tensor in layer.block_tensors().values()) == 3 * 4 * 2 * 2 * row_bytes
    assert 0 < error(backend.read(layer, range(6)), rows()) < most
    wrapped = backend.wrap(layer.spec, **layer.block_tensors())
    assert torch.equal(backend.read(wrapped, [5])[1], backend.read(layer, [5])[1])
    assert not backend.read(layer, [7])[0].any()


def test_the_scales_of_groups_follow_their_numbers(backend):
    layer = backend.allocate(hal.CacheSpec.mla(latent_dim=48, rope_dim=16, dtype="mixed", layout="NHD"), 1)
    key = torch.cat([torch.full((24,), 896.0), torch.full((24,), -112.0), torch.arange(16.0)])
    backend.write(layer, key.view(1, 1, 64), None, [0])
    numbers, scales, rest = (part.clone() for part in layer.key[0, 0, 0].split([48, 8, 32]))
    assert numbers.tolist() == [0x7E] * 24 + [0xFE] * 24
    assert scales.view(torch.float32).tolist() == [2.0, 0.25]
    assert rest.view(torch.bfloat16).tolist() == list(range(16))
    assert torch.equal(backend.read(layer, [0])[0].flatten(), key)


def test_a_layers_scale_multiplies_those_of_the_groups(backend):
    layer = backend.allocate(spec_in("two_scales", layout="NHD"), 1, k_scale=0.25)
    key = torch.tensor([3.0, 6.0, 12.0, 24.0]).repeat_interleave(16).expand(1, 2, 64)
    backend.write(layer, key, key, [0])
    assert layer.key[0, 0, 0, 32:].view(torch.float8_e4m3fn).tolist() == [2, 4, 8, 16]
    assert layer.value[0, 0, 0, 32:].view(torch.float8_e4m3fn).tolist() == [0.5, 1, 2, 4]
    assert torch.equal(backend.read(layer, [0])[0], key)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"dtype": "groups", "head_dim": 48}, "grouped packs 32 numbers together.*multiples of 32, not 48"),
        ({"dtype": "fp16", "value_dtype": "mixed", "head_dim": 128}, "mixed has 64 numbers, not 128"),
        ({"dtype": "grouped", "head_dim": 32, "scales": "token"}, "has no scales"),
    ],
)
def test_a_spec_that_does_not_fit_is_refused_with_the_reason(options, reason):
    with pytest.raises(hal.HalError, match=reason):
        hal.CacheSpec(num_kv_heads=1, **options)


def test_a_backend_that_does_not_declare_one_refuses_it():
    assert "does not support cache dtype grouped" in hal.get_backend("cpu").unsupported(spec_in("grouped"))[0]


@pytest.mark.parametrize("name", [*EXPECTED, "nvfp4", "mxfp4"])
def test_the_pool_attends_and_stores_prefixes(backend, name, tmp_path):
    (key, value), q = rows(9), torch.ones(9, 2, 64)
    layers = [(spec_in(name), hal.AttentionSpec(num_heads=2))]
    options = {"prefix_store": tmp_path, "model": "m"}
    first, second = (hal.KVCache(layers, "64KiB", backend, **options) for _ in range(2))
    assert first.add("a", list(range(9))) == 0
    with first.step({"a": 9}) as step:
        out = step.attend(0, q, key, value)
    first.flush()
    exact = torch.nn.functional.scaled_dot_product_attention(
        *(each.transpose(0, 1) for each in (q, key, value)), is_causal=True
    )
    assert error(out, exact.transpose(0, 1)) < 2 * EXPECTED.get(name, (0, 0.12))[1]
    assert second.add("b", list(range(9))) == 8
    with second.step({"b": 1}) as step:
        torch.testing.assert_close(step.attend(0, q[8:], key[8:], value[8:]), out[8:])


@pytest.mark.parametrize("name", EXPECTED)
def test_hal_plan_sizes_it(name, tmp_path, capsys):
    config = {"model_type": "x", "num_hidden_layers": 3, "num_attention_heads": 2, "hidden_size": 128}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert main(["plan", str(tmp_path), "--dtype", name, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["bytes_per_token"] == 3 * 2 * 2 * EXPECTED[name][0]
    assert report["quantised"]["two_scales"]["bytes_per_token"] == 3 * 2 * 2 * 36
    with pytest.raises(SystemExit):
        main(["plan", "--help"])
    assert name in capsys.readouterr().out


@pytest.mark.parametrize("name", EXPECTED)
def test_a_snapshot_file_keeps_every_bit_and_converts(backend, name, tmp_path):
    layer = written(backend, spec_in(name))
    hal.transfer.export_kv(backend, [layer], range(6)).save(tmp_path / "saved")
    saved, numbers = hal.transfer.Snapshot.load(tmp_path / "saved"), torch.stack(backend.read(layer, range(6)))
    for other in (name, "float32", "int8", *EXPECTED):
        target = backend.allocate(spec_in(other), 3)
        hal.transfer.import_kv(backend, [target], range(6), saved)
        most = 0 if other in (name, "float32") else EXPECTED.get(other, (0, 0.01))[1]
        assert error(backend.read(target, range(6)), numbers) <= most, other


# Names that are passed on or printed, and so decide nothing about how rows are stored.
MAY_NAME = {
    "_REMEDIES": "the formats that hal.hf recommends",
    "_THEIR_NAMES": "vLLM's own names",
    "OUR_NAMES": "the names that vLLM is given",
    "_NOT_OURS": "vLLM's names for other bytes",
    "_CHOICES": "SGLang's own names",
    "narrow": "the dtype of a model's weights",
}


def _is_look_up(call):
    return ast.unparse(call.func).endswith("Format.named")


def names_in(source):
    """The lines that name a quantised format or a family of them, or that compare any format's name."""
    known = [each for each in FORMATS.values() if each not in RECORDS]
    every = {word for each in known for word in (each.name, *each.aliases)}
    quantised = {word for each in known if each.quantised for word in (each.name, *each.aliases)} | {"float8"}
    tree, lines = ast.parse(source), set()
    assignments = [(node.targets[0], node.value) for node in ast.walk(tree) if isinstance(node, ast.Assign)]
    assignments += [(node.target, node.value) for node in ast.walk(tree) if isinstance(node, ast.AnnAssign)]
    allowed = {value for target, value in assignments if getattr(target, "id", None) in MAY_NAME}
    allowed |= {node for node in ast.walk(tree) if isinstance(node, ast.Call) and _is_look_up(node)}
    allowed = {inner for node in allowed for inner in ast.walk(node)}
    for node in set(ast.walk(tree)) - allowed:
        if isinstance(node, ast.Compare):
            operands = [each for side in (node.left, *node.comparators) for each in getattr(side, "elts", [side])]
            lines |= {each.lineno for each in operands if isinstance(each, ast.Constant) and each.value in every}
        elif isinstance(node, ast.Constant) and node.value in quantised:
            lines.add(node.lineno)
    return sorted(lines)


def test_no_other_code_compares_a_formats_name():
    planted = 'a = b == "int4"\nc = d.startswith("float8")\ne = f in ("bfloat16", g)\nh = {"int8": 1}\ni = "float32"'
    assert names_in(planted) == [1, 2, 3, 4]
    files = (path for path in ROOT.rglob("*.py") if path != ROOT / "_core/formats.py")
    assert [f"{path}:{line}" for path in files for line in names_in(path.read_text("utf-8"))] == []
