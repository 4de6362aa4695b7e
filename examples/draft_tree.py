"""Speculative decoding with a tree of drafts, which gives the same greedy tokens as plain decoding in fewer steps.

The drafts come from the text itself: whatever followed the last token before may follow it again.
"""

import argparse
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hal.hf

BRANCHES, DEPTH = 4, 6
PROMPT = "The red fox is quick. The red hen is slow. The blue fox is quick. The blue hen is slow. The green"


def draft_tree(text: list[int]) -> tuple[list[int], list[int]]:
    """Tokens, and each one's parent. The root is the text's last token, which has not run yet."""
    tokens, parents = [text[-1]], [-1]
    earlier = [place for place in range(len(text) - 1) if text[place] == text[-1]]
    children: dict[tuple[int, int], int] = {}
    for place in earlier[-BRANCHES:]:
        node = 0
        for token in text[place + 1 : place + 1 + DEPTH]:
            if (node, token) not in children:
                children[node, token] = len(tokens)
                tokens.append(token)
                parents.append(node)
            node = children[node, token]
    return tokens, parents


def agreeing_path(tokens: list[int], parents: list[int], choices: list[int]) -> list[int]:
    """The nodes from the root on, for as long as a child holds the token that the model chose after its parent."""
    path = [0]
    for node, (token, parent) in enumerate(zip(tokens, parents, strict=True)):
        if parent == path[-1] and token == choices[parent]:
            path.append(node)
    return path


def verify(engine: hal.hf.Engine, text: list[int]) -> list[int]:
    """Runs one tree, keeps the drafts that the model agrees with, and returns the tokens that follow the text."""
    tokens, parents = draft_tree(text)
    following: list[int] = []

    def accept(logits: torch.Tensor) -> dict[str, list[int]]:
        choices = logits.argmax(-1).tolist()
        path = agreeing_path(tokens, parents, choices)
        following.extend(choices[node] for node in path)
        return {"request": path}

    engine.forward({"request": tokens}, every_token=True, parents={"request": parents}, accept=accept)
    return following


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--max-new-tokens", type=int, default=32)
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    prompt = tokenizer.encode(args.prompt)
    if len(prompt) < 2:
        parser.error("it takes a prompt of two or more tokens")
    # In bfloat16, any two correct kernels sooner or later choose different tokens.
    engine = hal.hf.Engine(AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32), memory="256MiB")

    stored = engine.cache.add("request", prompt[:-1])
    engine.forward({"request": prompt[stored:-1]})
    text, steps = list(prompt), 0
    while len(text) < len(prompt) + args.max_new_tokens:
        text += verify(engine, text)
        steps += 1
    engine.cache.free("request")

    drafted = text[len(prompt) :][: args.max_new_tokens]
    same = drafted == engine.generate([prompt], args.max_new_tokens, eos_token_id=[])[0]
    print(f"{tokenizer.decode(drafted)!r}\n{len(drafted)} tokens in {steps} steps. The same as plain decoding: {same}")
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
