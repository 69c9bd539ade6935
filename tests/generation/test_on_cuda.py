"""A language model for CUDA: its kernel in emulation, its calls to the driver, and on a card."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tensorkiln
from tensorkiln import KilnError
from tensorkiln.targets import resolve
from tensorkiln_compiler.backends.cuda.cache_writes import CudaCacheWrite
from tensorkiln_compiler.backends.cuda.cached_attention import CudaCachedAttention
from tensorkiln_compiler.backends.cuda.cached_products import CudaCachedProduct
from tensorkiln_compiler.backends.cuda.compiler import pick_source
from tensorkiln_compiler.backends.registry import backend_for
from tensorkiln_compiler.ir.anchor import find_anchor
from tensorkiln_compiler.operators.cache import cache_operands
from tensorkiln_compiler.schedules.choice import Choice
from tests.compiler.building import hardware, legalized
from tests.compiler.entry.test_cuda_driver import compile_driver, script
from tests.compiler.schedules.cuda.emulator import compile_emulated, emulate, emulate_all
from tests.compiler.schedules.cuda.test_kernels import operands_of, run
from tests.generation.models import (
    PROMPT,
    PROMPTS,
    ROOM,
    built,
    causal_lm,
    exported,
    own_tokens,
    sources_of,
    texts_of,
    tokens_of,
)
from tests.generation.onnx_decoders import save_decoder
from tests.generation.picking import GREEDY, SAMPLINGS, check_extremes, check_picks
from tests.workspace import REPOSITORY


@pytest.mark.parametrize(
    ("family", "dtype", "batch", "tolerance"),
    [("gemma2", "float32", 2, 2e-6), ("llama", "bfloat16", 1, 1e-2)],
)
def test_attention_matches_its_definition_in_emulation(family, dtype, batch, tolerance, tmp_path):
    model, room = causal_lm(family, num_hidden_layers=1), 600
    path = exported(model.bfloat16() if dtype == "bfloat16" else model, tmp_path, room, batch)
    spec = {
        "kv_cache": {"max_length": room, "batch": batch},
        "dims": {"input_ids_1": {"typical": 3}},
    }
    build, rule = legalized(path, "h100", **spec), CudaCachedAttention()
    (kernel,) = (each for each in build.kernels if rule.space(each, build.request.target))
    anchor, arrays = find_anchor(kernel), operands_of(kernel)
    named = dict(zip(kernel.buffers, arrays, strict=True))
    _, keys, values, first, end = map(named.get, cache_operands(anchor))
    first[:], end[:] = [[2, 7, 300], [90, 2, 5]][:batch], [[3, 590, 333], [95, 400, 6]][:batch]
    places = np.arange(room)
    seen = (first[:, None, :, None] <= places) & (places < end[:, None, :, None]) & (places != 9)
    (mask,) = (array for array in arrays if array.shape[-2:] == seen.shape[-2:])
    mask[...] = seen if mask.dtype == bool else np.where(seen, 0, np.finfo("float32").min)
    cpu = resolve("native", [hardware()])
    want = run(kernel, kernel.func, cpu, arrays, tmp_path / "plain.so").astype("float64")
    for rows in (keys, values):
        rows[:, :, :2] = rows[:, :, 590:] = np.nan
    (settings,) = rule.space(kernel, build.request.target)
    launch = rule.launch(kernel, anchor, build.request.target, settings)
    got = emulate(kernel, launch, arrays, tmp_path)[-1].astype("float64")
    assert np.abs(got - want).max() <= tolerance * np.abs(want).max()


def one_layer(folder, batch, family="llama", **spec):
    model = causal_lm(family, num_hidden_layers=1, hidden_size=256, intermediate_size=256)
    path = exported(model.bfloat16(), folder, batch=batch)
    build = legalized(path, "h100", kv_cache={"max_length": ROOM, "batch": batch}, **spec)
    backend = backend_for(build.request.target)
    return [Choice(kernel, backend) for kernel in build.kernels], build.request.target


def with_new_rows(cache, rows, first, places):
    cache, (_, heads, _, depth) = cache.copy(), cache.shape
    for (text, token), place in np.ndenumerate(places):
        if place >= 0:
            cache[text, :, place] = rows[text, token, first:][: heads * depth].reshape(heads, depth)
    return cache


def test_a_batch_has_the_kernels_of_one_text(tmp_path):
    one, three = (Counter(c.option.source for c in one_layer(tmp_path, n)[0]) for n in (1, 3))
    # A rotary embedding or a norm that was not fused would be a further kernel.
    assert three.total() <= one.total()
    sources = ["few_rows", "few_rows_to_cache", "cached_attention", "cache_write"]
    for counts in (one, three):
        assert [counts[f"cuda.{source}"] for source in sources] == [3, 1, 1, 0]


def test_a_large_batch_writes_each_text_at_its_own_place(tmp_path):
    choices, target = one_layer(tmp_path, 17)
    (write,) = (each.kernel for each in choices if each.option.source == "cuda.cache_write")
    arrays = operands_of(write)
    arrays[-1][:, 0] = [-1, ROOM - 1, *range(15)]
    got = emulate(write, *CudaCacheWrite().launches(write, target), arrays, tmp_path)
    for number, first in enumerate(write.written_operator.firsts):
        wanted = with_new_rows(arrays[number], arrays[2 + number], first, arrays[-1])
        np.testing.assert_array_equal(got[number], wanted)


@pytest.mark.parametrize(
    ("family", "spec"),
    [("llama", {"weight_precision": "int4"}), ("gpt2", {})],
    ids=["turned", "plain"],
)
def test_the_product_writes_the_cache_in_emulation(family, spec, tmp_path):
    choices, target = one_layer(tmp_path, 2, family, **spec)
    (choice,) = (each for each in choices if each.option.source == CudaCachedProduct.source)
    assert choice.kernel.nodes and not choice.rejected
    launches = CudaCachedProduct().launches(choice.kernel, target, choice.option.settings)
    cpu = resolve("native", [hardware()])
    for tokens in (1, 5, 9):
        kernel = replace(choice.kernel, sizes=dict.fromkeys(choice.kernel.sizes, tokens))
        assert sum(kernel.size(each.grid[0]) > 0 for each in launches) == 1 or tokens == 9
        arrays = operands_of(kernel)
        *_, keys, values, places, _ = arrays
        places[:] = [range(ROOM - tokens, ROOM), range(-1, tokens - 1)]
        wanted = run(kernel, kernel.func, cpu, arrays, tmp_path / f"plain-{tokens}.so")
        *_, new_keys, new_values, _, got = emulate_all(kernel, launches, arrays, tmp_path)
        error = np.abs(got.astype("float64") - wanted.astype("float64"))
        assert error.max() <= 1e-2 * np.abs(wanted.astype("float64")).max()
        firsts = kernel.written_operator.firsts
        for old, new, first in zip((keys, values), (new_keys, new_values), firsts, strict=True):
            np.testing.assert_array_equal(new, with_new_rows(old, got, first, places))


@pytest.fixture(scope="module")
def h100_build(llama_file):
    return built(llama_file, "h100")


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return compile_driver(tmp_path_factory.mktemp("driver"))


def test_the_kernel_that_picks_tokens_in_emulation(h100_build, driver, tmp_path):
    """The library's own runtime launches it."""
    launcher = Path(__file__).with_name("emulated_pick.h").read_text()
    kernel = compile_emulated(pick_source() + launcher, tmp_path / "pick.so")
    text = f"""
    sys.path.insert(0, {str(REPOSITORY)!r})
    from tests.generation.picking import *
    run_pick = ctypes.CDLL({str(kernel)!r}).run_pick
    change("on_launch", ctypes.cast(run_pick, ctypes.c_void_p).value, ctypes.c_void_p)
    model = tensorkiln.load(sys.argv[2])
    check_picks(model, 4200, 2, "float32", [GREEDY, *SAMPLINGS])
    check_picks(model, 700, 1, "float16", SAMPLINGS[:1])
    check_picks(model, 700, 1, "bfloat16", SAMPLINGS[-1:])
    check_extremes(model, 2050)
    assert count("bytes_to_host") == 0
    """
    script(driver, h100_build[1], text)


def test_a_token_takes_one_wait_and_no_logits_go_to_the_host(h100_build, driver):
    text = """
    model = tensorkiln.load(sys.argv[2])
    for options, launches in (({}, 2), ({"top_k": 5, "top_p": 0.5}, 9)):
        tokens = model.generate([1, 2, 3], 20, **options)
        for _ in range(12):
            next(tokens)
        names = "waits", "bytes_to_host", "allocations", "graph_launches", "kernel_launches"
        assert during(lambda: next(tokens), *names) == [1, 0, 0, 1, launches]
    model.close()
    assert count("alive") == 0
    """
    script(driver, h100_build[1], text)


def test_one_graph_serves_every_token_and_the_cache_is_never_copied(h100_build, driver):
    report, library = h100_build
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
    script(driver, library, text)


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
def test_picks_on_a_card(llama_file, llama_library):
    with tensorkiln.load(built(llama_file, "cuda")[1]) as loaded:
        for vocabulary, texts in ((97, 256), (151_936, 5), (600_000, 1)):
            for dtype in ("float32", "float16", "bfloat16"):
                check_picks(loaded, vocabulary, texts, dtype, [GREEDY, *SAMPLINGS])
            check_extremes(loaded, vocabulary)
        options = {"temperature": 1.5, "top_k": 30, "top_p": 0.9, "seed": 2}
        assert list(loaded.generate(PROMPT, 30, **options)) == tokens_of(
            llama_library, 30, **options
        )
        with pytest.raises(KilnError, match="index 97"):
            next(loaded.generate([97], 1))
        assert list(loaded.generate(PROMPT, 9)) == tokens_of(llama_library, 9)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_a_batch_on_a_card(family, tmp_path):
    model = causal_lm(family)
    report, library = built(exported(model, tmp_path, batch=3), "cuda", batch=3)
    assert report.verification.status == "passed"
    with tensorkiln.load(library) as loaded:
        assert texts_of(loaded, PROMPTS, 20) == [own_tokens(model, each, 20) for each in PROMPTS]


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [3, 20])
def test_a_batch_in_bfloat16_on_a_card(batch, tmp_path):
    model = causal_lm("llama", hidden_size=256, intermediate_size=256).bfloat16()
    report, library = built(exported(model, tmp_path, 700, batch), "cuda", 700, batch)
    assert report.verification.status == "passed"
    assert ("cuda.cache_write" if batch > 16 else "cuda.few_rows_to_cache") in sources_of(report)
    prompts, options = [*PROMPTS, list(range(90)) * 3], {"top_p": 0.9, "seed": 1}
    with tensorkiln.load(library) as loaded:
        alone = [list(loaded.generate(each, 30, **options)) for each in prompts]
        assert texts_of(loaded, prompts, 30, **options) == alone


@pytest.mark.gpu
def test_a_float32_model_with_a_cache_in_float16_on_a_card(llama_file):
    report, _ = built(llama_file, "cuda", kv_cache={"max_length": ROOM, "precision": "fp16"})
    assert report.verification.status == "passed" and "cuda.cached_attention" in sources_of(report)


@pytest.mark.gpu
def test_bfloat16_on_a_card(tmp_path):
    report, _ = built(exported(causal_lm("llama").bfloat16(), tmp_path, 700), "cuda", 700)
    assert report.verification.status == "passed"


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["concat", "group_query"])
def test_onnx_on_a_card(form, tmp_path):
    path = save_decoder(tmp_path, form)
    assert tokens_of(built(path, "cuda")[1], 30) == tokens_of(built(path)[1], 30)
