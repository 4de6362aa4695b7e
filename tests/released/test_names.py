"""A program that was written against release 0.1.0 finds each name and call that the manual's pages show."""

import importlib

import pytest

from tests.released import surface

NAMES = surface.recorded("names")


def breaks(old, new):
    """Why a call that fitted the `old` parameters could fail, or mean something else, with the `new` ones."""

    def parse(parameters):
        split = (each.partition("=") for each in parameters)
        return {head.split()[1]: (head.split()[0], default) for head, _, default in split}

    old, new = parse(old), parse(new)
    for place, (name, (kind, default)) in enumerate(old.items()):
        if kind.startswith("VAR"):
            if kind not in (new_kind for new_kind, _ in new.values()):
                yield f"*{name} is gone"
        elif name not in new:
            yield f"{name} is gone"
        elif new[name][0] not in (kind, "POSITIONAL_OR_KEYWORD"):
            yield f"{name} is now {new[name][0]}"
        elif kind != "KEYWORD_ONLY" and list(new).index(name) != place:
            yield f"{name} has moved"
        elif default and new[name][1] != default:
            yield f"{name}'s default was {default}"
    for name, (kind, default) in new.items():
        if name not in old and not default and not kind.startswith("VAR"):
            yield f"{name} is new and required"


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        (lambda a, b=1, *, c=2: 0, False),
        (lambda a=0, b=1, c=2, d=3, *, e=4: 0, False),
        (lambda a, b=1: 0, True),
        (lambda a, *, b=1, c=2: 0, True),
        (lambda a, d=0, b=1, *, c=2: 0, True),
        (lambda a, b=2, *, c=2: 0, True),
        (lambda a, b, *, c=2: 0, True),
        (lambda a, b=1, *, c=2, d: 0, True),
    ],
)
def test_the_comparison_allows_new_optional_arguments_and_nothing_else(new, broken):
    assert any(breaks(surface.parameters(lambda a, b=1, *, c=2: 0), surface.parameters(new))) == broken


@pytest.mark.parametrize("path", NAMES)
def test_a_name_is_exported_and_takes_the_same_calls(path):
    package, _, name = path.rpartition(".")
    assert name in importlib.import_module(package).__all__
    thing = surface.resolve(path)
    old, new = NAMES[path], surface.describe(thing)
    problems = list(breaks(old["parameters"], new["parameters"])) if "parameters" in old else []
    for method, parameters in old.get("methods", {}).items():
        found = breaks(parameters, new["methods"][method]) if method in new["methods"] else ["is gone"]
        problems += [f"{method}: {problem}" for problem in found]
    problems += [f"it is no longer a {x}" for x in old.get("bases", []) if x not in new["bases"]]
    assert not problems
