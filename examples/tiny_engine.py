"""A small engine that uses only the backend API. It has its own model, block allocator and batching loop."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

import hal

VOCAB, WIDTH, LAYERS, HEADS, KV_HEADS, HEAD_DIM, BLOCK = 100, 64, 2, 4, 2, 16, 16


class Model(torch.nn.Module):
    """A toy transformer with random weights. `attend(layer, q, k, v)` is all that it needs from a cache."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = torch.nn.Embedding(VOCAB, WIDTH), torch.nn.Embedding(256, WIDTH)
        self.qkv = torch.nn.ModuleList(torch.nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_DIM) for _ in range(LAYERS))
        self.head = torch.nn.Linear(WIDTH, VOCAB)
        for qkv in self.qkv:
            torch.nn.init.normal_(qkv.weight, std=0.25)  # large, so that a fault in attention changes the tokens

    def forward(
        self, tokens: torch.Tensor, positions: torch.Tensor, attend: Callable[..., torch.Tensor]
    ) -> torch.Tensor:
        x = self.tokens(tokens) + self.positions(positions)
        for layer, qkv in enumerate(self.qkv):
            q, k, v = qkv(x).unflatten(1, (-1, HEAD_DIM)).split([HEADS, KV_HEADS, KV_HEADS], 1)
            x = F.layer_norm(x + attend(layer, q, k, v).flatten(1), (WIDTH,))
        return self.head(x)


class Engine:
    def __init__(self, model: Model, num_blocks: int = 32) -> None:
        self.spec = hal.CacheSpec(num_kv_heads=KV_HEADS, head_dim=HEAD_DIM, block_size=BLOCK, dtype="float32")
        self.attention = hal.AttentionSpec(num_heads=HEADS)
        self.backend = hal.get_backend(spec=self.spec, attention=self.attention)
        self.layers = [self.backend.allocate(self.spec, num_blocks) for _ in range(LAYERS)]
        self.model, self.free = model.to(self.backend.device), list(range(num_blocks))

    def generate(self, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        texts, stored = [list(prompt) for prompt in prompts], [0] * len(prompts)
        tables: list[list[int]] = [[] for _ in prompts]
        for _ in range(new_tokens):  # the first step is a ragged prefill, and the rest are decodes
            for text, token in zip(texts, self.step(texts, stored, tables), strict=True):
                text.append(token)
            stored = [len(text) - 1 for text in texts]
        self.free += [block for table in tables for block in table]
        return [text[-new_tokens:] for text in texts]

    def step(self, texts: list[list[int]], stored: list[int], tables: list[list[int]]) -> list[int]:
        new = []  # each new token, with its position and its slot
        for text, start, table in zip(texts, stored, tables, strict=True):
            while len(table) * BLOCK < len(text):
                table.append(self.free.pop())
            new += [(text[i], i, table[i // BLOCK] * BLOCK + i % BLOCK) for i in range(start, len(text))]
        tokens, positions, slots = torch.tensor(new, device=self.backend.device).T
        kv_lens = torch.tensor([len(text) for text in texts])
        q_lens = kv_lens - torch.tensor(stored)
        plan = self.backend.plan(self.spec, self.attention, hal.ForwardMeta(tables, kv_lens, q_lens))  # once a step

        def attend(layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
            self.backend.write(self.layers[layer], k, v, slots)  # write first, then attend
            return plan.run(q, self.layers[layer])

        return self.model(tokens, positions, attend)[q_lens.cumsum(0) - 1].argmax(-1).tolist()


def without_a_cache(model: Model, text: list[int], new_tokens: int) -> list[int]:
    def attend(layer: int, *qkv: torch.Tensor) -> torch.Tensor:
        heads_first = (each.transpose(0, 1) for each in qkv)
        return F.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True).transpose(0, 1)

    for _ in range(new_tokens):
        text = [*text, int(model(torch.tensor(text), torch.arange(len(text)), attend)[-1].argmax())]
    return text[-new_tokens:]


if __name__ == "__main__":
    torch.manual_seed(0)
    model, prompts = Model().requires_grad_(False), [[1, 2, 3], list(range(40)), [7] * 16]
    right = [without_a_cache(model, prompt, 12) for prompt in prompts]
    engine = Engine(model)
    tokens = engine.generate(prompts, 12)
    print(f"On {engine.backend.name}:", *tokens, sep="\n")
    assert tokens == right
    print("The same tokens as without a cache.")
