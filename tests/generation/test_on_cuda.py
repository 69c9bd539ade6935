"""A language model for CUDA: its kernel in emulation, its calls to the driver, and on a card."""

import numpy as np
import pytest

import tensorkiln
from tensorkiln import KilnError
from tensorkiln.targets import resolve
from tensorkiln_compiler.backends.cuda.cached_attention import CudaCachedAttention
from tensorkiln_compiler.ir.anchor import find_anchor
from tensorkiln_compiler.operators.cache import cache_operands
from tests.compiler.building import hardware, legalized
from tests.compiler.entry.test_cuda_driver import compile_driver, script
from tests.compiler.schedules.cuda.emulator import emulate
from tests.compiler.schedules.cuda.test_kernels import operands_of, run
from tests.generation.models import (
    PROMPT,
    ROOM,
    built,
    causal_lm,
    exported,
    own_tokens,
    sources_of,
    tokens_of,
)
from tests.generation.onnx_decoders import save_decoder


@pytest.mark.parametrize(
    ("family", "dtype", "tolerance"), [("gemma2", "float32", 2e-6), ("llama", "bfloat16", 1e-2)]
)
def test_attention_matches_its_definition_in_emulation(family, dtype, tolerance, tmp_path):
    model, room = causal_lm(family, num_hidden_layers=1), 600
    path = exported(model.bfloat16() if dtype == "bfloat16" else model, tmp_path, room)
    spec = {"kv_cache": {"max_length": room}, "dims": {"input_ids_1": {"typical": 3}}}
    build, rule = legalized(path, "h100", **spec), CudaCachedAttention()
    (kernel,) = (each for each in build.kernels if rule.space(each, build.request.target))
    anchor, arrays = find_anchor(kernel), operands_of(kernel)
    named = dict(zip(kernel.buffers, arrays, strict=True))
    _, keys, values, first, end = map(named.get, cache_operands(anchor))
    first[:], end[:] = [2, 7, 300], [3, 590, 333]
    places = np.arange(room)
    seen = (first[:, None] <= places) & (places < end[:, None]) & (places != 9)
    (mask,) = (array for array in arrays if array.shape[-2:] == seen.shape)
    mask[...] = seen if mask.dtype == bool else np.where(seen, 0, np.finfo("float32").min)
    cpu = resolve("native", [hardware()])
    want = run(kernel, kernel.func, cpu, arrays, tmp_path / "plain.so").astype("float64")
    for rows in (keys, values):
        rows[:, :, :2] = rows[:, :, 590:] = np.nan
    (settings,) = rule.space(kernel, build.request.target)
    launch = rule.launch(kernel, anchor, build.request.target, settings)
    got = emulate(kernel, launch, arrays, tmp_path)[-1].astype("float64")
    assert np.abs(got - want).max() <= tolerance * np.abs(want).max()


def test_one_graph_serves_every_token_and_the_cache_is_never_copied(llama_file, tmp_path):
    report, library = built(llama_file, "h100")
    assert report.verification.status in ("passed", "graph_only")
    assert "cuda.cached_attention" in sources_of(report)
    assert not any(
        kernel.name.startswith("stage") and kernel.bytes > 64 for kernel in report.kernels
    )
    text = """
    model = tensorkiln.load(sys.argv[2])
    step = lambda position: model(np.array([[1]]), np.array([position]))
    names = "graphs", "graph_launches", "allocations", "kernels_run", "kernel_launches"
    for position in range(12):
        step(position)
    usual = during(lambda: step(12), *names)
    assert usual[:3] == [0, 1, 0] and usual[3] > 30 and usual[4] <= 5, usual
    held = count("bytes")
    model.run({"input_ids": np.array([[1]]), "position": np.array([5]), **model.state})
    model.reset()
    assert during(lambda: step(6), *names) == usual and count("bytes") == held
    """
    script(compile_driver(tmp_path), library, text)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_greedy_tokens_on_a_card(family, tmp_path):
    model, count = causal_lm(family), ROOM - len(PROMPT) + 1
    report, library = built(exported(model, tmp_path), "cuda")
    assert report.verification.status == "passed"
    with tensorkiln.load(library) as loaded:
        for _ in range(2):
            assert list(loaded.generate(PROMPT, count)) == own_tokens(model, PROMPT, count)
        before = loaded.state
        with pytest.raises(
            KilnError, match="index 48" if family == "gpt2" else "the cache has only"
        ):
            loaded(np.array([[1, 2]]), np.array([ROOM - 1]))
        np.testing.assert_equal(loaded.state, before)


@pytest.mark.gpu
def test_bfloat16_on_a_card(tmp_path):
    report, _ = built(exported(causal_lm("llama").bfloat16(), tmp_path, 700), "cuda", 700)
    assert report.verification.status == "passed"


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["concat", "group_query"])
def test_onnx_on_a_card(form, tmp_path):
    path = save_decoder(tmp_path, form)
    assert tokens_of(built(path, "cuda")[1], 30) == tokens_of(built(path)[1], 30)
