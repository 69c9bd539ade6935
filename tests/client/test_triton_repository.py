"""`tensorkiln triton` batches requests only where their rows cannot mix."""

import pytest

from tensorkiln.cli import main
from tests.compiler.frontends.models import save_onnx

ROWS = "(float[n, 8] x) => (float[n, 8] y) { y = Softmax <axis = 1> (x) }"
TOKENS = """(int64[n, 5] x) => (float[n, 5] y) {
    f = Cast <to = 1> (x)  m = ReduceMean(f)  y = Sub(f, m)
}"""


@pytest.fixture
def write(service, tmp_path, capsys):
    def run(text, *flags, **spec):
        library = tmp_path / "net.so"
        service.compile(save_onnx(tmp_path, text), {"target": "native"} | spec, output=library)
        status = main(["triton", str(library), "-o", str(tmp_path / "models/net"), *flags])
        return status, " ".join("".join(capsys.readouterr()).split())

    return run


@pytest.mark.parametrize(
    ("text", "flags", "spec", "rows", "said"),
    [
        (ROWS, [], {}, 32, "up to 32"),
        (ROWS, [], {"dims": {"n": {"max": 50}}}, 50, "up to 50"),
        (ROWS, ["--max-batch", "0"], {}, 0, "not batched"),
        (ROWS, [], {"shapes": {"x": [4, 8]}}, 0, "one symbolic size"),
        (ROWS.replace("axis = 1", "axis = 0"), [], {}, 0, "changes with the rows beside it"),
        (TOKENS, [], {}, 0, "changes with the rows beside it"),
        (ROWS, [], {"target": "graviton2"}, 0, "could not be tried"),
        (ROWS, ["--max-batch", "7"], {"target": "graviton2"}, 7, "up to 7"),
    ],
)
def test_batching(write, tmp_path, text, flags, spec, rows, said):
    status, printed = write(text, *flags, **spec)
    config = (tmp_path / "models/net/config.pbtxt").read_text()
    assert status == 0 and said in printed and f"max_batch_size: {rows}\n" in config
    assert [path.name for path in (tmp_path / "models").iterdir()] == ["net"]


def test_refusals_leave_the_repository_as_it_was(write, tmp_path):
    assert "bfloat16" in write("(bfloat16[2] x) => (bfloat16[2] y) { y = Identity(x) }")[1]
    assert "only up to 4" in write(ROWS, "--max-batch", "5", dims={"n": {"max": 4}})[1]
    assert not (tmp_path / "models").exists() and write(ROWS)[0] == 0
    (config := tmp_path / "models/net/config.pbtxt").write_text("edited")
    assert write(ROWS)[0] == 2 and config.read_text() == "edited"
