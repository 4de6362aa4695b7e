"""`hal plan` says what a model's cache takes, and what fits in a given memory."""

import argparse
import json

from hal._core import values
from hal._core.values import parse_bytes


def run(args: argparse.Namespace) -> None:
    memory = None if args.memory is None else parse_bytes("--memory", args.memory)
    for name in ("context", "sequences", "step_tokens", "tp", "block_size"):
        if getattr(args, name) is not None:
            values.integer(f"--{name.replace('_', '-')}", getattr(args, name))

    # Only now, so that a mistyped number does not wait for torch.
    from hal._cli.plan_report import Question, plan_report
    from hal._cli.plan_text import print_plan
    from hal.models import read_model

    cache_format = {"dtype": args.dtype, "value_dtype": args.value_dtype, "rotate": args.rotate}
    model = read_model(args.config, **cache_format, block_size=args.block_size, tp_size=args.tp)
    question = Question(memory, args.context, args.sequences, args.step_tokens)
    report = plan_report(model, question, args.tp, args.block_size)
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        print_plan(report)
