import argparse

import pytest

from tensorkiln import KilnError, Spec
from tensorkiln.cli.compile_flags import configure, specs_of

WANTED = Spec(target="h100", shapes={"x": ["batch", 3, 224]}, verify="off", tuning={"seconds": 100})
YAML = "target: h100\nverify: off\nshapes:\n  x: [batch, 3, 224]\ntuning:\n  seconds: 1e2\n"
TOML = 'target = "h100"\nverify = "off"\n[shapes]\nx = "batchx3x224"\n[tuning]\nseconds = 100\n'
JSON = """// For the nightly build
{target: 'h100', "verify": "off", "shapes": {"x": ["batch", "3", 224,]},
 "tuning": {"seconds": 100},}
"""


@pytest.fixture
def specs(tmp_path):
    def specs(name, data, *flags):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        configure(parser := argparse.ArgumentParser())
        return specs_of(parser.parse_args(["m.onnx", "--spec", str(tmp_path / name), *flags]))

    return specs


@pytest.mark.parametrize(("suffix", "text"), [("yaml", YAML), ("toml", TOML), ("json", JSON)])
def test_each_language_as_editors_save_it(specs, suffix, text):
    forms = [text.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32")]
    forms += [text.replace("\n", "\r\n"), text.replace("  ", "\t"), text.replace(" ", "\u00a0")]
    forms += [text.replace('"off"', "\u201coff\u201d"), f"# caf\xe9\n{text}".encode("cp1252")]
    forms += [f"```{suffix}\n{text}```\n"]
    for form in forms:
        for name in (f"spec.{suffix}", f"SPEC.{suffix.upper()}", "spec.txt"):
            assert specs(name, form) == [WANTED], (name, form)


def test_flags_override_the_file_and_targets_multiply(specs):
    text = "targets: [h100, a100, h100]\nshapes: {x: 1x2, y: [1x3x8]}\ntuning: {mode: off}\n"
    first, second = specs(
        "s.yml", text, "--shape", "x=max_len,", "--tune", "5", "--dim", "max_len=::9"
    )
    assert (first.target, second.target) == ("h100", "a100")
    assert second.shapes == {"x": ["max_len"], "y": [1, 3, 8]} and second.dims["max_len"].max == 9
    assert (second.tuning.mode, second.tuning.seconds) == ("tune", 5)
    assert [spec.target for spec in specs("s.yml", text, "--target", "t4")] == ["t4"]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("s.yaml", "target: a\ntarget: b\n", "line 2.*duplicate"),
        ("s.json", '{"target": "a", "target": "b"}', "Duplicate"),
        ("s.json", '{"target": "a"\n"verify": "off"}', "line 2"),
        ("s.toml", "target = h100", "line 1"),
        ("s.yaml", "target: a\n---\ntarget: b\n", "2 documents"),
        ("s.yaml", "", "no fields"),
        ("s.yaml", "taget: h100", "did you mean 'target'"),
        ("s.yaml", "precision: fp16", "No target"),
        ("s.yaml", "target: a\nshapes: {x: -1x3}", "shapes.x"),
        ("s.yaml", "target: a\nshapes:\n  x: 0x10", "shapes.x"),
    ],
)
def test_a_fault_is_named(specs, name, text, cause):
    with pytest.raises(KilnError, match=cause) as caught:
        specs(name, text)
    assert caught.value.problem.code == "invalid_spec"
