"""Plugins that were written against release 0.1.0 keep working, and keep passing the suite."""

import dataclasses

import pytest
import torch

import hal
from tests.conformance.running import failures, results
from tests.released import exports, plugins, surface

PLUGINS = plugins.FromScratch, plugins.OwnAttend, plugins.Narrowed


@pytest.mark.parametrize("every", [7, pytest.param(1, marks=pytest.mark.full)])
@pytest.mark.parametrize("plugin", PLUGINS)
def test_it_conforms(plugin, every):
    found = list(results(plugin(), every=every, tiers=("shapes", "small")))
    assert not failures(found) and sum(result.status == "passed" for result in found) > 20


@pytest.mark.parametrize("plugin", PLUGINS)
def test_it_claims_nothing_that_was_added_later(plugin):
    backend, known = plugin(), surface.recorded("objects")["Capabilities"]["replaceable"]
    assert not [name for name, claim in dataclasses.asdict(backend.capabilities).items() if claim and name not in known]
    for rule in ("chunk", "key_ranges", "mask", "top_k"):
        assert {result.status for result in results(backend, f"probe/{rule}*")} == {"unsupported"}
    for cases in ("write/rotated-*", "write/*-values"):
        assert {result.status for result in results(backend, cases)} == {"unsupported"}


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
