from tensorkiln.cli import main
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
    with Listener(lambda _: (200, {}, listing)) as server:
        assert main(["tuning", "prune", "--kernel", "k007", "--server", server.url]) == 2
    assert [request.method for request in server.requests] == ["GET"]
