"""Plugins that were written against release 0.1.0 keep working, and keep passing the suite."""

import pytest
import torch

import hal
from hal_conformance._results import Request
from hal_conformance._session import Session
from tests.released import exports, plugins

PLUGINS = plugins.FromScratch, plugins.OwnAttend, plugins.Narrowed


def failures(plugin, stride):
    session = Session(Request(), plugin())
    results = [session.run(recipe) for recipe in list(session.recipes.values())[::stride] if recipe.tier != "default"]
    assert sum(result.status == "passed" for result in results) > 20
    return [f"{result.name}: {result.explain()}" for result in results if result.status == "failed"]


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.full)])
@pytest.mark.parametrize("plugin", PLUGINS)
def test_it_conforms(plugin, stride):
    assert not failures(plugin, stride)


@pytest.mark.parametrize("plugin", PLUGINS[:2])
def test_a_pool_runs_on_it_and_hands_a_request_on(plugin):
    expected = exports.prefilled("windows")
    layers = [
        (layer.spec, hal.AttentionSpec(num_heads=4, window=x))
        for layer, x in zip(expected.layers, (None, 6), strict=True)
    ]
    cache = hal.KVCache(layers, "64KiB", plugin())
    cache.import_sequence("a", expected.export_sequence("a"))
    torch.testing.assert_close(exports.decoded("windows", cache), exports.decoded("windows", expected))
    back = exports.pool("windows")
    back.import_sequence("a", cache.export_sequence("a"))
    torch.testing.assert_close(exports.forward(back, [7]), exports.forward(expected, [7]))
