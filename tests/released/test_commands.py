"""A script that was written against release 0.1.0 finds every flag and JSON key."""

import pytest

import hal_conformance
from tests.released import surface


@pytest.mark.parametrize("command", surface.recorded("flags"))
def test_a_command_keeps_its_flags(command):
    old, new = surface.recorded("flags")[command], surface.flags()[command]
    assert old.keys() <= new.keys()
    for flag, now in new.items():
        was = old.get(flag, now | {"required": False})
        assert now["required"] <= was["required"], flag
        assert now["nargs"] == was["nargs"] or (was["nargs"], now["nargs"]) in (("+", "*"), (None, "?")), flag
        assert now["choices"] is None or (was["choices"] and set(was["choices"]) <= set(now["choices"])), flag


@pytest.mark.parametrize("command", surface.recorded("outputs"))
def test_a_command_keeps_its_json_keys(command, folder, tmp_path):
    old = surface.recorded("outputs")[command]
    if command == "hal-conformance":
        with surface.plugins_installed(tmp_path):
            new = surface.json_output(command, folder)
    else:
        new = surface.json_output(command, folder)
    assert new["status"] == old["status"]
    assert sorted(set(old["keys"]) - set(new["keys"])) == []


def test_patterns_for_groups_of_conformance_cases_still_match():
    groups = "allocate attend bad invariance large layout plan probe read refusals shape sweep wrap write"
    assert {str(case).partition("/")[0] for case in hal_conformance.cases("reference")} >= set(groups.split())
