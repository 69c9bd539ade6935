"""`generate`: its options, its errors, and the ways to it from a module."""

import subprocess

import numpy as np
import pytest
import tokenizers
import torch

from tensorkiln import KilnError
from tensorkiln.cli import build_parser
from tensorkiln.cli.compile_flags import specs_of
from tensorkiln.contract.manifest_file import HEADER
from tests.compiler.building import save_model
from tests.generation.models import (
    PROMPT,
    ROOM,
    VOCABULARY,
    built,
    causal_lm,
    own_tokens,
    tokens_of,
)
from tests.servers import program
from tests.workspace import REPOSITORY, Workspace


def code_of(call):
    with pytest.raises(KilnError) as caught:
        call()
    return caught.value.problem.code


def test_from_a_module_to_text_through_the_service(service, tmp_path):
    module, user = causal_lm("llama"), Workspace(tmp_path, service)
    module.generation_config.eos_token_id = own_tokens(module, PROMPT, 7)[-1]
    wanted = own_tokens(module, PROMPT, 30)
    spec = {"target": "native", "kv_cache": {"max_length": ROOM}}
    build = service.compile(module, spec, output=tmp_path / "lm.so")
    assert len(wanted) <= 7 and tokens_of(build.library, 30) == wanted
    assert len(tokens_of(build.library, 30, stop_tokens=[])) == 30

    words = {f"w{token}": token for token in range(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    command = "tensorkiln", "generate", "lm.so", " ".join(f"w{token}" for token in PROMPT)
    user.run(*command, succeeds=False)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert user.run(*command) == "".join(f" w{token}" for token in wanted) + "\n"

    (tmp_path / "bundle.zip").write_bytes(
        service.http.get(f"/v1/jobs/{build.job.id}/bundle").content
    )
    assert "Passed" in user.run("tensorkiln", "verify", "bundle.zip")


def test_the_c_example(llama, llama_library, tmp_path):
    source, example = REPOSITORY / "examples/generate/generate.c", tmp_path / "generate"
    flags = "-Wall", "-Wextra", "-Werror", f"-I{HEADER.parent}"
    subprocess.run([program("cc", "gcc"), *flags, source, llama_library, "-o", example], check=True)
    done = subprocess.run([example, "99", *map(str, PROMPT)], capture_output=True, text=True)
    assert list(map(int, done.stdout.split())) == own_tokens(llama, PROMPT, ROOM - len(PROMPT) + 1)
    assert done.returncode == 1
    assert f"position {ROOM}, but the cache has only those from 0 to {ROOM - 1}" in done.stderr


def test_a_full_cache_is_an_error_after_the_tokens_that_fit(llama, model):
    made = []
    assert code_of(lambda: made.extend(model.generate(PROMPT, ROOM))) == "cache_full"
    assert made == own_tokens(llama, PROMPT, ROOM - len(PROMPT) + 1)
    assert code_of(lambda: model.generate([1] * (ROOM + 1), 1)) == "cache_full"
    assert list(model.generate(PROMPT, 5)) == made[:5]
    assert list(model.generate(PROMPT + made[:-1], 1)) == made[-1:]


@pytest.mark.parametrize("position", [ROOM - 2, -1, 2**63 - 1])
def test_a_call_that_does_not_fit_writes_no_row(model, position):
    model(np.array([PROMPT]), np.array([0]))
    before = model.state
    with pytest.raises(KilnError):
        model(np.array([[1, 2, 3]]), np.array([position]))
    np.testing.assert_equal(model.state, before)
    assert all(array.any() for array in before.values())
    model.reset()
    assert not any(array.any() for array in model.state.values())


def test_a_text_cannot_go_on_after_another_has_used_the_cache(model):
    first, second = model.generate(PROMPT, 5), model.generate([1, 2], 5)
    next(first), next(second)
    assert code_of(lambda: next(first)) == "cache_replaced"
    assert len(list(second)) == 4


def test_prompts_of_each_kind(model):
    wanted = list(model.generate(PROMPT, 3))
    for prompt in (tuple(PROMPT), np.array(PROMPT, "int32"), torch.tensor([PROMPT])):
        assert list(model.generate(prompt, 3)) == wanted
    assert list(model.generate(PROMPT, 3, stop_tokens={wanted[1]})) == wanted[:2]
    assert list(model.generate(PROMPT, 0)) == []
    with pytest.raises(KilnError, match=f"index {VOCABULARY}"):
        next(model.generate([VOCABULARY], 1))


@pytest.mark.parametrize("prompt", [[], "text", [1.5], [-1], [[1], [2]], [[1], [2, 3]], None])
def test_a_bad_prompt(model, prompt):
    assert code_of(lambda: model.generate(prompt, 1)) == "invalid_input"


@pytest.mark.parametrize(
    "option",
    [
        {"max_new_tokens": -1},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_k": 0},
        {"top_k": 1.5},
        {"top_p": 0},
        {"top_p": 1.1},
        {"seed": "a"},
        {"stop_tokens": ["."]},
    ],
    ids=str,
)
def test_a_bad_option(model, option):
    with pytest.raises(KilnError, match=f"`{next(iter(option))}` is"):
        model.generate(PROMPT, **{"max_new_tokens": 1} | option)


def test_a_library_without_a_cache(tmp_path):
    path = save_model(tmp_path, "(T[4] x) => (T[4] y) { y = Relu(x) }")
    library = built(path, kv_cache=None, verify="off")[1]
    assert code_of(lambda: tokens_of(library, 1)) == "no_kv_cache"


def test_a_seed_repeats_its_samples(model):
    first, again, other = (list(model.generate(PROMPT, 20, top_p=0.9, seed=n)) for n in (1, 1, 2))
    assert first == again != other
    assert list(model.generate(PROMPT, 20, top_k=1)) == list(model.generate(PROMPT, 20))


def test_the_flags_of_compile_add_to_a_spec_file(tmp_path):
    (tmp_path / "spec.yaml").write_text("kv_cache: {max_length: 8, stop_tokens: [2]}")
    words = f"compile m.onnx --target native --spec {tmp_path}/spec.yaml --kv-cache 64 --kv-batch 3"
    (spec,) = specs_of(build_parser().parse_args([*words.split(), "--weight-precision=int8"]))
    assert spec.kv_cache.model_dump() == {"max_length": 64, "batch": 3, "stop_tokens": [2]}
    assert spec.weight_precision == "int8"
