import json
import os
import subprocess
import sys

import pytest

from tensorkiln.cli import main
from tensorkiln.cli.records_file import parse_records
from tensorkiln.contract.problem import KilnError
from tests.listener import Listener
from tests.service.driver import record


def test_records_are_imported_listed_exported_and_pruned(service, tmp_path, capsys):
    def command(*words):
        status = main(["tuning", *words, "--server", service.url, "--project", "moving"])
        return status, "".join(capsys.readouterr())

    text = "".join(record(kernel=f"k{n:03}").model_dump_json() + "\n" for n in range(250))
    (tmp_path / "records").write_text(text + "{}")
    assert "Line 251" in command("import", str(tmp_path / "records"))[1]
    (tmp_path / "records").write_text(text, "utf-16", newline="\r\n")  # As PowerShell's `>` does.
    assert command("import", str(tmp_path / "records")) == (0, "Kept 250 of 250 records\n")
    assert command("export") == (0, text)
    assert command("list")[1].count("matmul") == 250
    assert command("prune")[0] == 2
    assert command("prune", "--kernel", "k007") == (0, "Removed 1 records\n")
    assert command("prune", "--target", "cuda/sm_90") == (0, "Removed 249 records\n")


def test_nothing_is_pruned_on_a_service_that_ignores_the_filter():
    listing = f"[{record(kernel='other').model_dump_json()}]".encode()
    with Listener(lambda asked: (404 if "origins" in asked.path else 200, {}, listing)) as server:
        assert main(["tuning", "prune", "--kernel", "k007", "--server", server.url]) == 2
    assert [request.method for request in server.requests] == ["GET"]


def test_the_apis_own_answer_is_imported_and_listed_in_an_ascii_locale(service, tmp_path):
    accented = record(name="d\u00e9codeur", model="mod\u00e8le.onnx")
    service.http.post("/v1/tuning?project=from", json=[accented.model_dump()]).raise_for_status()
    answer = service.http.get("/v1/tuning?project=from").text
    (tmp_path / "records").write_text(answer, "utf-8-sig")
    locale = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}

    def command(*words):
        flags = ["--server", service.url, "--project", "to"]
        line = [sys.executable, "-m", "tensorkiln", "tuning", *words, *flags]
        return subprocess.check_output(line, env=locale, text=True)

    assert command("import", tmp_path / "records") == "Kept 1 of 1 records\n"
    assert "d\\xe9codeur" in command("list")
    assert parse_records(command("export")) == [accented]


def test_records_may_be_indented_as_jq_prints_them():
    records = [record(kernel=name) for name in "ab"]
    assert parse_records("\n".join(each.model_dump_json(indent=2) for each in records)) == records


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"seconds": float("nan")}, "`seconds`"),
        ({"default_seconds": float("inf")}, "`default_seconds`"),
        ({"settings": {"tile": float("nan")}}, "NaN or infinity in `settings`"),
        ({"device": ...}, "`device`: field required"),
        ({"format": 2}, "`format` is 2"),
    ],
)
def test_a_bad_record_is_named_by_place_and_field(change, said):
    good = record().model_dump()
    bad = {name: value for name, value in (good | change).items() if value is not ...}
    texts = {
        "Line 3": f"{json.dumps(good)}\n\n{json.dumps(bad)}",
        "Item 2": json.dumps([good, bad]),
    }
    for place, text in texts.items():
        with pytest.raises(KilnError, match=f"{place} .*{said}"):
            parse_records(text)
