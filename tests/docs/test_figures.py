"""Every figure stands once, in a table that `make figures` writes."""

import re
import shlex

import pytest

from benchmarks import figures, timing

GENERATED = re.compile(r"<!-- figures: (\w+) -->.*?<!-- end -->", re.DOTALL)


def test_each_table_has_one_place():
    places = [name for page in figures.PAGES for name in GENERATED.findall(page.read_text())]
    assert sorted(places) == sorted([*figures.TABLES, "headlines"])


def test_no_speed_is_typed_in_by_hand():
    for page in figures.PAGES:
        assert not re.findall(r".*\d(?:×| times as | ms\b| µs| GB/s).*", GENERATED.sub("", page.read_text())), page


def test_the_readme_repeats_the_manuals_figures():
    assert figures.block("headlines")[1][0] == figures.markdown(figures.headlines())


def test_speed_and_time_are_medians_of_each_turns_ratio(capsys):
    turns = {"ours": [1, 10, 2], "slow": [3, 30, 50], "slower": [40, 400, 1]}
    timing.show_speed(turns)
    timing.show_time(turns, "ours", "slower")
    assert figures.rows_of(capsys.readouterr().out) == [
        ["ours", "slow, and slower", "3.0× and 40× the speed"],
        ["ours", "slower", "2.5% of the time"],
    ]


def test_a_table_is_rewritten_in_place_and_a_failed_command_writes_nothing(tmp_path, monkeypatch):
    page, text = tmp_path / "page.md", "Before\n\n<!-- figures: it -->\n\n{}\n\n<!-- end -->\n\nAfter\n"
    page.write_text(text.format("| old |"))
    monkeypatch.setattr(figures, "PAGES", [page])
    command = "sh -c " + shlex.quote('echo a log; echo "| int8 | ${SPEED:-1.5} |"')
    figures.write("it", figures.Table(("Format", "A", "B"), [command], "SPEED=2.5 {}").measure())
    assert page.read_text() == text.format("| Format | A | B |\n|---|--:|--:|\n| int8 | 1.5 | 2.5 |")
    with pytest.raises(SystemExit, match="gave no figures"):
        figures.Table((), [f"{command}; false"]).measure()
