"""The release's Python names, commands, flags, settings and API fields are all still there."""

from pathlib import Path

from tests.release.interface import facts


def test_nothing_is_gone_renamed_or_newly_required(stored, service):
    released = (Path(__file__).with_name("0.1.0") / "interface.txt").read_text().splitlines()
    today = facts(stored / "plain.so", service.http.get("/openapi.json").json())
    assert {fact.split()[0] for fact in released} == {
        "python",
        "command",
        "setting",
        "api",
        "field",
    }
    assert sorted(set(released) - set(today)) == []
