import argparse

import pytest

from tensorkiln import KilnError, Spec
from tensorkiln.cli.compile_flags import configure, specs_of
from tensorkiln.cli.spec_file import read_spec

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


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("изображение", "cp1251"), ("größe", "cp1252"), ("入力", "cp932"), ("§€вñ", "utf-8")],
)
def test_a_name_is_read_in_the_files_own_encoding(specs, name, encoding):
    text = f"target: h100\nshapes:\n  {name}: [1, 3]\n"
    assert specs("s.yaml", text.encode(encoding))[0].shapes == {name: [1, 3]}


@pytest.mark.parametrize(
    ("file", "form"),
    [
        ("s.json", '{"target": "h100", "shapes": {"NAME": [1]}}'),
        ("s.json", '{\u201ctarget\u201d:\u00a0\u201ch100\u201d, "shapes": {"NAME": [1]}}'),
        ("s.toml", "target = \u2018h100\u2019\n[shapes]\n'NAME' = [1]"),
        ("s.yaml", 'target: \u201ch100\u201d # it\'s ours\nshapes:\n\t"NAME": [1]'),
    ],
)
def test_a_quoted_string_is_never_rewritten(specs, file, form):
    name = "a: \u201cb\u201d, \u2018c\u2019,\u00a0d\u200b\te"
    (spec,) = specs(file, form.replace("NAME", name))
    assert (spec.target, spec.shapes) == ("h100", {name: [1]})


def test_an_unquoted_string_keeps_its_curly_quotes(specs):
    name = "it\u2019s\u00a0the \u201cfirst\u201d one"
    assert specs("s.yaml", f"target: h100\nshapes:\n  {name}: [1]")[0].shapes == {name: [1]}


def test_a_file_that_is_not_text_is_refused(specs):
    with pytest.raises(KilnError, match=r"s\.json is not text.*UTF-8"):
        specs("s.json", bytes(range(256)))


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
        ("s.json", '{"target": "h100\u201d}', "curly quotes"),
        ("s.toml", "target = h100", "line 1"),
        ("s.yaml", "target: a\n---\ntarget: b\n", "2 documents"),
        ("s.yaml", "", "no fields"),
        ("s.yaml", "taget: h100", "did you mean 'target'"),
        ("s.yaml", "precision: fp16", "No target"),
        ("s.yaml", "target: a\nshapes: {x: -2x3}", "shapes.x"),
        ("s.yaml", "target: a\nshapes:\n  x: 0x10", "shapes.x"),
    ],
)
def test_a_fault_is_named(specs, name, text, cause):
    with pytest.raises(KilnError, match=cause) as caught:
        specs(name, text)
    assert caught.value.problem.code == "invalid_spec"


@pytest.mark.parametrize("level", ["[{}]", "{{<<: [{}]}}"])
def test_aliases_within_aliases_are_refused_before_they_are_written_out(tmp_path, level):
    lines = ["a0: &a0 {k: 1}"]
    lines += [f"a{n}: &a{n} " + level.format(", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 30)]
    (tmp_path / "spec.yaml").write_text("\n".join(lines))
    with pytest.raises(KilnError, match="aliases"):
        read_spec(tmp_path / "spec.yaml")
    (tmp_path / "spec.yaml").write_text("shapes: {a: &same [1, 2], b: *same}")
    assert read_spec(tmp_path / "spec.yaml") == {"shapes": {"a": [1, 2], "b": [1, 2]}}
