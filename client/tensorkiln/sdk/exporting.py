"""Exports a torch.nn.Module. The caller hands over `torch`, which the client does not depend on."""

from __future__ import annotations

import io
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from tensorkiln.contract.problem import KilnError

_LONGEST_CAUSE = 1500
# What to do, by the words of PyTorch's error.
_FIXES = {
    r"transformers\.\S*Cache": (
        "A cache of transformers is no tensor. Call the model with `use_cache=False`, or wrap it "
        "in a module that takes and returns the cache's tensors."
    ),
    r"[Dd]ata.dependent": (
        "Python code in the module reads a tensor's values. Write that part with tensor "
        "operators, such as `torch.where` or `torch.cond`."
    ),
    r"dynamic_shapes|Constraints violated": (
        "Give `dynamic_shapes` one entry for each of `example_inputs`. `torch.export.Dim.AUTO` "
        "leaves a size as free as the module lets it be."
    ),
    r"": "Change the module until torch.export.export takes it with these inputs.",
}


def export(torch: Any, module: Any, examples: Any, dynamic_shapes: Any) -> Any:
    if examples is None:
        fix = "Give `example_inputs`: a tensor, a tuple of them, or a dict by argument name."
        raise KilnError("invalid_request", "A module is exported by running it on examples.", fix)
    named = dict(examples) if isinstance(examples, Mapping) else {}
    arguments = tuple(examples) if isinstance(examples, tuple | list) else (examples,)

    def trace() -> Any:
        given = () if isinstance(examples, Mapping) else arguments
        return torch.export.export(module, given, named, dynamic_shapes=dynamic_shapes)

    configs = _configs_with_cache(module)
    if configs and _may_need_cache(torch, module):
        with suppress(Exception):
            return trace()
    try:
        with _without_cache(configs):
            return trace()
    except Exception as error:
        raise failure(f"export {type(module).__name__}", error) from error


def saved(torch: Any, program: Any) -> BinaryIO:
    archive = io.BytesIO()
    try:
        torch.export.save(program, archive)
    except Exception as error:
        fix = "Have the module take and return only tensors, in tuples, lists or dicts."
        raise failure("save the program", error, fix) from error
    return archive


def _configs_with_cache(module: Any) -> list[Any]:
    """Those that make a model of transformers return its cache, which torch.export refuses."""
    if "transformers" not in sys.modules:
        return []
    configs = (getattr(part, "config", None) for part in module.modules())
    return list({id(c): c for c in configs if getattr(c, "use_cache", None) is True}.values())


def _may_need_cache(torch: Any, module: Any) -> bool:
    """A caller's own module may read the cache, and a caller may have taught export to take it."""
    transformers = sys.modules["transformers"]
    return (
        not type(module).forward.__module__.startswith("transformers.")
        or transformers.DynamicCache in torch.utils._pytree.SUPPORTED_NODES
    )


@contextmanager
def _without_cache(configs: Sequence[Any]) -> Iterator[None]:
    """Passing `use_cache=False` instead would need its own entry in `dynamic_shapes`."""
    for config in configs:
        config.use_cache = False
    try:
        yield
    finally:
        for config in configs:
            config.use_cache = True


def failure(action: str, error: Exception, fix: str | None = None) -> KilnError:
    """Quotes the error's first paragraph, in whole sentences. The rest is on debugging PyTorch."""
    paragraph = " ".join(str(error).strip().partition("\n\n")[0].split())
    cause, *sentences = re.split(r"(?<=[.!?]) ", paragraph)
    for sentence in sentences:
        if len(cause) + len(sentence) > _LONGEST_CAUSE:
            break
        cause += f" {sentence}"
    fix = fix or next(fix for words, fix in _FIXES.items() if re.search(words, paragraph))
    detail = f"torch.export cannot {action}: {type(error).__name__}: {cause}"
    return KilnError("export_failed", detail, fix)
