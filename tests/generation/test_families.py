"""Models of transformers, exported by the client, give transformers' own tokens."""

import numpy as np
import pytest
import torch
import transformers
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import tensorkiln
from tensorkiln import KilnError
from tensorkiln.contract.spec import KvCache
from tensorkiln.sdk.model_files import open_model
from tests.generation.models import (
    FAMILIES,
    PROMPT,
    ROOM,
    built,
    causal_lm,
    exported,
    own_tokens,
    sources_of,
    tokens_of,
)

# As many as fit: the last is not written into the cache.
ALL = ROOM - len(PROMPT) + 1


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.long
def test_greedy_tokens_until_the_cache_is_full(family, tmp_path):
    model = causal_lm(family)
    report, library = built(exported(model, tmp_path))
    wanted = own_tokens(model, PROMPT, ALL)
    assert len(set(wanted)) > 8
    assert tokens_of(library, ALL) == wanted
    assert "cpu.cached_attention" in sources_of(report)
    assert report.verification.status == "passed"
    assert [run.dims["position"] for run in report.verification.runs] == [0, 19, 20, 21, 22, 47]


_ATTENTION = {"intermediate_size": 80, "num_key_value_heads": 2, "head_dim": 16}
_LINEAR = {f"linear_{name}": 4 for name in ("num_key_heads", "num_value_heads", "key_head_dim")}
OTHER_CACHES = {
    "mamba": {"state_size": 4},
    "qwen3_5_text": _ATTENTION | _LINEAR | {"layer_types": ["linear_attention", "full_attention"]},
    # A table holds its masks.
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 8},
    # Its last layer reads the keys and values of the first.
    "gemma4_text": _ATTENTION | {
        "layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1,
        "vocab_size_per_layer_input": 97, "hidden_size_per_layer_input": 8,
    },
}  # fmt: skip


@pytest.mark.parametrize(
    "family",
    [
        name if name == "mamba" else pytest.param(name, marks=pytest.mark.long)
        for name in OTHER_CACHES
    ],
)
def test_other_kinds_of_cache_give_each_new_text_its_own_tokens(family, tmp_path):
    model = causal_lm(family, **OTHER_CACHES[family])
    report, library = built(exported(model, tmp_path))
    assert report.verification.status == "passed"
    assert not [each for each in report.diagnostics if each.severity != "info"]
    with tensorkiln.load(library) as loaded:
        for prompt in (PROMPT, [3], PROMPT[::-1]):
            assert list(loaded.generate(prompt, 20)) == own_tokens(model, prompt, 20)


def test_recurrent_layers_refuse_a_batch():
    with pytest.raises(KilnError, match="recurrent layers"):
        open_model(
            causal_lm("qwen3_5_text", **OTHER_CACHES["qwen3_5_text"]),
            cache=KvCache(max_length=ROOM, batch=2),
        )


def test_a_prompt_that_takes_several_calls(llama, llama_file):
    _, library = built(llama_file, dims={"input_ids_1": {"max": 3}}, verify="off")
    assert tokens_of(library, 9) == own_tokens(llama, PROMPT, 9)


@pytest.mark.long
def test_bfloat16_has_a_cache_of_that_type(tmp_path):
    report, library = built(exported(causal_lm("llama").bfloat16(), tmp_path))
    assert report.verification.status == "passed"
    assert {array.dtype.name for array in tensorkiln.load(library).state.values()} == {"bfloat16"}


@pytest.mark.long
def test_a_float32_model_with_a_cache_in_float16(llama, llama_file):
    report, library = built(llama_file, kv_cache={"max_length": ROOM, "precision": "fp16"})
    assert report.verification.status == "passed" and "cpu.cached_attention" in sources_of(report)
    assert {array.dtype.name for array in tensorkiln.load(library).state.values()} == {"float16"}
    assert tokens_of(library, 12) == own_tokens(llama, PROMPT, 12)


def test_separate_weights_keep_the_names_of_the_model(llama_file):
    _, library = built(llama_file, weights="separate", verify="off")
    other = causal_lm("llama", initializer_range=0.3)
    with tensorkiln.load(library, weights=other.state_dict()) as model:
        assert list(model.generate(PROMPT, 9)) == own_tokens(other, PROMPT, 9)


def test_the_static_cache_of_transformers(tmp_path):
    model = causal_lm("llama", num_hidden_layers=1)
    wanted = own_tokens(model, PROMPT, ALL)
    model.generation_config.use_cache, model.generation_config.cache_implementation = True, "static"
    step, tokens = (
        TorchExportableModuleWithStaticCache(model, 1, ROOM),
        torch.export.Dim("n", max=9),
    )
    inputs = {"input_ids": torch.tensor([PROMPT]), "cache_position": torch.arange(len(PROMPT))}
    shapes = {"input_ids": {1: tokens}, "cache_position": {0: tokens}}
    program = torch.export.export(step, (), inputs, dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "model.pt2")
    report, library = built(tmp_path / "model.pt2")
    assert "cpu.cached_attention" in sources_of(report)
    assert tokens_of(library, ALL) == wanted


def test_attention_reads_only_what_its_mask_shows(tmp_path):
    """Beyond the newest token, and before a window. A NaN that was read would reach the logits."""
    _, library = built(
        exported(causal_lm("mistral", **FAMILIES["llama"], sliding_window=4), tmp_path)
    )
    with tensorkiln.load(library) as model:
        model(np.array([PROMPT]), np.array([0]))
        step = {"input_ids": np.array([[3]]), "position": np.array([7])}
        state, wanted = model.state, model.run(step)["logits"]
        for array in state.values():
            array[:, :, :4] = array[:, :, 8:] = np.nan
        np.testing.assert_array_equal(model.run(step | state)["logits"], wanted)
        for array in state.values():
            array[:, :, 4] = np.nan
        assert np.isnan(model.run(step | state)["logits"]).all()


def test_export_leaves_the_model_as_it_was():
    model = causal_lm("gpt2").train()
    file, _ = open_model(model, cache=KvCache(max_length=ROOM))
    file.seek(0)
    calls = torch.export.load(file).graph.find_nodes(
        op="call_function", target=torch.ops.aten.dropout.default
    )
    assert calls and not any(call.args[2] for call in calls)
    assert all(part.training for part in model.modules())


@pytest.mark.parametrize(
    ("make", "room", "words"),
    [
        (lambda: causal_lm("gpt2"), ROOM + 1, f"the model has {ROOM} positions"),
        # It counts positions from its padding token, and not as it is told to.
        (lambda: causal_lm("roberta", is_decoder=True, pad_token_id=1), ROOM, "gives other logits"),
        (lambda: causal_lm("moshi", sliding_window=8, ffn_dim=64), ROOM, "window of 8"),
        (lambda: causal_lm("rwkv"), ROOM, "something other than keys"),
        (
            lambda: transformers.AutoModel.from_config(causal_lm("llama").config),
            ROOM,
            "not a causal",
        ),
    ],
    ids=["positions", "offset", "window", "rwkv", "headless"],
)
def test_what_cannot_be_exported_says_why(make, room, words):
    with pytest.raises(KilnError, match=words):
        open_model(make(), cache=KvCache(max_length=room))
