"""A kind of layer is one class: the pool carries one that it has never heard of."""

import pytest
import torch

import hal
from hal._cache import geometry, groups
from hal._cache.groups.full import FullAttention
from tests.cache import toy

RATIO = 3
LAYERS = [toy.layer(), toy.layer(attention={"softcap": 5.0})]  # the softcap marks the layer of the new kind


class EveryThirdToken(FullAttention):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.span = RATIO * self.size


@pytest.fixture
def cache(monkeypatch):
    usual = groups.kind_of
    for module in (groups, geometry):
        monkeypatch.setattr(module, "kind_of", lambda s, a: (EveryThirdToken, None) if a.softcap else usual(s, a))
    return toy.pool(LAYERS, 24)


def run(cache, request, tokens, chunk):
    """Stores each token's id, in the second layer only for every third token. Returns the hit."""
    tokens = list(tokens)
    hit = cache.length(request) if request in cache else cache.add(request, tokens)
    for start in range(hit, len(tokens), chunk):
        new = tokens[start : start + chunk]
        needed, free = cache.blocks_needed(request, len(new)), cache.free_blocks
        with cache.step({request: new}) as step:
            assert free - cache.free_blocks == needed
            for layer, ids in enumerate((new, new[(RATIO - 1 - start) % RATIO :: RATIO])):
                rows = torch.tensor(ids, dtype=torch.float32)[:, None, None].expand(-1, 2, 8)
                cache.backend.write(cache.layers[layer], rows, rows, step.slots[layer])
    return hit


def held(cache, request):
    return cache.backend.read(cache.layers[1], cache.slots(request, 1))[0][:, 0, 0].tolist()


@pytest.mark.parametrize("chunk", [1, 5, 40])
def test_a_layer_with_one_entry_for_every_third_token(cache, chunk):
    tokens = list(range(1, 27))
    run(cache, "a", tokens, chunk)
    assert (held(cache, "a"), cache.stats().used_blocks) == (tokens[2::3], 7 + 2)
    assert hal.KVCache.memory_for(LAYERS, [26]) == 9 * cache.stats().block_bytes

    other = [*tokens[:20], 50, 51, 52, 53]
    assert run(cache, "hit", other, chunk) == 12
    cache.fork("a", "fork")
    cache.truncate("fork", 20)
    cache.offload("fork")
    cache.restore("fork")
    run(cache, "fork", other, chunk)
    cache.free("hit")
    cache.import_sequence("imported", cache.export_sequence("fork"))
    assert held(cache, "fork") == held(cache, "imported") == other[2::3]
    assert held(cache, "a") == tokens[2::3]
