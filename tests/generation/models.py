"""Tiny seeded language models, and their libraries."""

import shutil

import torch
import transformers

import tensorkiln
from tensorkiln.contract.spec import KvCache
from tensorkiln.sdk.model_files import open_model
from tensorkiln_compiler import pipeline
from tensorkiln_compiler.request import LIBRARY_NAME
from tests.compiler.building import request_for

VOCABULARY, ROOM = 97, 48
PROMPT = [5, 80, 13, 44, 7, 61, 29]
# The longest takes two calls of a batch, and the shortest none.
PROMPTS = [PROMPT, [3], list(range(20, 41)), [9, 2]]
# With weights as small as the usual ones, or tied ones, a model only repeats its last token.
_SIZES = {
    "vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4,
    "initializer_range": 0.2, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None,
    "tie_word_embeddings": False,
}  # fmt: skip
_SHARED = {"intermediate_size": 80, "num_key_value_heads": 2}
FAMILIES = {
    "llama": _SHARED,
    "qwen2": _SHARED | {"num_key_value_heads": 1},
    # Its layers take turns with a window, and it caps its scores, which needs `eager`.
    "gemma2": _SHARED | {"head_dim": 24, "sliding_window": 6, "attn_logit_softcapping": 5.0},
    "phi": {"intermediate_size": 80},
    "gpt2": {"max_position_embeddings": ROOM},
}


def causal_lm(family, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, **_SIZES | FAMILIES.get(family, {}) | changes
    )
    attention = "eager" if getattr(config, "attn_logit_softcapping", None) else None
    return transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=attention
    ).eval()


def own_tokens(model, prompt, count):
    """Those of transformers' greedy search."""
    ids = torch.tensor([prompt])
    mask = torch.ones_like(ids)
    made = model.generate(ids, attention_mask=mask, max_new_tokens=count, do_sample=False)
    return made[0, len(prompt) :].tolist()


def exported(model, folder, room=ROOM, batch=1):
    """As the client does it."""
    file, name = open_model(model, cache=KvCache(max_length=room, batch=batch))
    file.seek(0)
    with (folder / name).open("wb") as copy:
        shutil.copyfileobj(file, copy)
    return folder / name


def built(path, target="native", room=ROOM, batch=1, **spec):
    """The report, and the library's path."""
    request = request_for(path, target, **{"kv_cache": {"max_length": room, "batch": batch}} | spec)
    report = pipeline.compile_model(request)
    assert report.error is None, report.error
    return report, request.folder / LIBRARY_NAME


def tokens_of(library, count, prompt=PROMPT, **options):
    with tensorkiln.load(library) as model:
        return list(model.generate(prompt, count, **options))


def texts_of(model, prompts, count, **options):
    texts = [[] for _ in prompts]
    for number, token in model.generate_batch(prompts, count, **options):
        texts[number].append(token)
    return texts


def sources_of(report):
    return {kernel.source for kernel in report.kernels}
