"""`tensorkiln generate`."""

from __future__ import annotations

import argparse
import re
import sys
import time
from pathlib import Path
from typing import Any

from tensorkiln.contract.plain_text import one_line
from tensorkiln.contract.problem import KilnError

_TOKENIZER = "tokenizer.json"


def configure(parser: argparse.ArgumentParser) -> None:
    """Continue a text with a language model's library."""
    add = parser.add_argument
    add("library", type=Path)
    add("prompt", help="the text to continue; - reads it from standard input")
    add(
        "--tokenizer",
        metavar="FILE_OR_NAME",
        help=f"a {_TOKENIZER}, its folder, or a model's name on Hugging Face (beside the library)",
    )
    add("-n", "--max-new-tokens", type=int, default=128, metavar="N", help="the most to make (128)")
    add("--temperature", type=float, metavar="T", help="sample; without it, take the likeliest")
    add("--top-k", type=int, metavar="K", help="sample among this many of the likeliest tokens")
    add(
        "--top-p",
        type=float,
        metavar="P",
        help="sample among the likeliest that make up this share",
    )
    add("--seed", type=int, metavar="N", help="repeat the same samples")
    add("--stop-token", type=int, action="append", metavar="ID", help="in place of the library's")
    add("--threads", type=int, metavar="N", help="on a CPU (one for each core)")
    add("--device", type=int, default=0, metavar="N", help="which GPU (0)")
    parser.set_defaults(run=_generate)


def _generate(options: argparse.Namespace) -> None:
    from tensorkiln.loading import load

    with load(options.library, device=options.device, threads=options.threads) as model:
        tokenizer = _open_tokenizer(options.tokenizer or str(options.library.parent))
        from tokenizers.decoders import DecodeStream

        prompt = tokenizer.encode(_read_prompt(options.prompt)).ids
        sampling = {
            name: getattr(options, name) for name in ("temperature", "top_k", "top_p", "seed")
        }
        tokens = model.generate(
            prompt, options.max_new_tokens, stop_tokens=options.stop_token, **sampling
        )
        # A character may take several tokens, and a token's spaces depend on those before it.
        stream, times = DecodeStream(skip_special_tokens=True), list[float]()
        for token in prompt:
            stream.step(tokenizer, token)
        start = time.perf_counter()
        try:
            for token in tokens:
                times.append(time.perf_counter() - start)
                print(_harmless(stream.step(tokenizer, token) or ""), end="", flush=True)
        finally:
            print()
    if times:
        speed = f"{len(prompt)} tokens of prompt in {1e3 * times[0]:.0f} ms, and {len(times)} made"
        if len(times) > 1:
            speed += f" at {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens a second"
        print(speed, file=sys.stderr)


def _read_prompt(given: str) -> str:
    try:
        return (sys.stdin.buffer.read() if given == "-" else given.encode()).decode("utf-8-sig")
    except UnicodeError as error:
        detail = f"The prompt is not UTF-8: {error}."
        raise KilnError("invalid_input", detail, "Convert it, as with iconv.") from None


def _harmless(text: str) -> str:
    """A model may write what a terminal would obey."""
    return re.sub(r"[^\w \t\n]", lambda match: one_line(match[0]), text)


def _open_tokenizer(name: str) -> Any:
    try:
        from tokenizers import Tokenizer
    except ImportError:
        detail = "`tensorkiln generate` needs the tokenizers library."
        raise KilnError("tokenizer_unreadable", detail, "Run `pip install tokenizers`.") from None
    path = Path(name, _TOKENIZER) if Path(name).is_dir() else Path(name)
    is_local = Path(name).exists() or path.suffix == ".json"
    try:
        return Tokenizer.from_file(str(path)) if is_local else Tokenizer.from_pretrained(name)
    except Exception as error:  # The library raises no class of its own.
        detail = f"The tokenizer {str(path)!r} cannot be read: {str(error).splitlines()[0][:300]}"
        fix = f"Give --tokenizer the model's {_TOKENIZER}, or its name on Hugging Face."
        raise KilnError("tokenizer_unreadable", detail, fix) from None
