"""Generates text with a tiny model of each causal family in transformers, and compares the tokens
with transformers' own. A run goes on from where the last one stopped."""

import argparse
import gc
import os
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

from tensorkiln_compiler import frontends, pipeline
from tests.zoo.tiny.__main__ import outcome_of

ROOM, COUNT = 40, 24


def _made(name):
    import torch
    import transformers

    from tests.generation.models import PROMPT, own_tokens
    from tests.zoo.tiny.from_transformers import MOST_PARAMETERS, shrunk
    from tests.zoo.tiny.steps import randomize

    default, make = (
        transformers.CONFIG_MAPPING[name](),
        transformers.AutoModelForCausalLM.from_config,
    )
    config = type(default)(**shrunk(default, False))
    config.is_decoder, config.tie_word_embeddings = True, False
    with torch.device("meta"):
        if make(config).num_parameters() > MOST_PARAMETERS:
            raise ValueError("it is still large")
    torch.manual_seed(0)
    model = make(config, dtype=torch.float32).eval()
    model.generation_config = transformers.GenerationConfig()
    with torch.no_grad():
        randomize(model)
    return model, own_tokens(model, PROMPT, COUNT)


def _check(name, target):
    from tensorkiln import KilnError
    from tests.compiler.building import request_for
    from tests.generation.models import exported, tokens_of

    try:
        model, wanted = _made(name)
    except Exception as error:
        return "not made", f"{type(error).__name__}: {error}"
    with tempfile.TemporaryDirectory() as folder:
        try:
            file = exported(model, Path(folder), ROOM)
        except KilnError as error:
            return "not exported", error.problem.detail
        request = request_for(file, target, kv_cache={"max_length": ROOM})
        report = pipeline.compile_model(request)
        if report.error:
            return "refused", f"{report.error.code}: {report.error.detail}"
        got = tokens_of(request.folder / "model.so", COUNT)
    warnings = (each.code for each in report.diagnostics if each.severity != "info")
    return ("passed", " ".join(warnings)) if got == wanted else ("wrong", f"{got} for {wanted}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="such as mistral")
    parser.add_argument("--target", default="native", help="one that this machine can run")
    parser.add_argument("--folder", type=Path, default=Path("build/zoo-decoders"))
    parser.add_argument("--again", nargs="+", default=[], metavar="OUTCOME")
    args = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    pipeline.preload()
    frontends.preload_pytorch()
    import transformers.generation.utils
    import transformers.modeling_utils
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    transformers.logging.set_verbosity_error()
    gc.freeze()
    args.folder.mkdir(parents=True, exist_ok=True)
    tally = Counter()
    for name in args.names or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        step, record = (
            partial(_check, name, args.target),
            args.folder / f"{name}-{args.target}.json",
        )
        outcome, detail, seconds = outcome_of(step, record, args.again)
        tally[outcome] += 1
        print(f"{name:28}{outcome:14}{seconds:6.1f} s  {detail[:300]}", flush=True)
    print(dict(tally))
    return int(tally["wrong"] + tally["crashed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
