"""From a name, spelled any way, to the target that it stands for."""

from __future__ import annotations

import copy
import difflib
import re
from functools import cache
from typing import NamedTuple

from tensorkiln.contract.problem import KilnError
from tensorkiln.targets import cpus, nvidia, other_gpus
from tensorkiln.targets.draft import Config, invalid, tvm_facts

BRANDS = {"nvidia", "geforce", "tesla", "amd", "radeon", "instinct", "intel", "apple", "aws"}
_CUDA_ARCHITECTURES = re.compile(r"((sm|compute)[ _-]?\d+(\.\d)?[af]?[,+;\s]*)+", re.IGNORECASE)


class Named(NamedTuple):
    name: str
    config: Config
    limits: dict[str, int | float]
    aliases: tuple[str, ...] = ()
    # Of x86-64, oldest first, where it names several.
    levels: tuple[str, ...] = ()


def listed() -> list[Named]:
    """The catalogue's entries."""
    entries = [
        Named("native", {"kind": "llvm", "mcpu": "native"}, {}, ("cpu",)),
        Named("cuda", {"kind": "cuda"}, {}, ("gpu",)),
    ]
    entries += [
        Named(card.name, nvidia.card_config(card), card.limits(), card.aliases)
        for card in nvidia.CARDS
    ]
    entries += [Named(arch, {"kind": "cuda", "arch": arch}, {}) for arch in nvidia.ARCHITECTURES]
    for names, config in (cpus.NAMED | other_gpus.NAMED).items():
        entries.append(Named(names[0], config, {}, names[1:]))
    return entries


def look_up(name: str) -> Named | None:
    if _CUDA_ARCHITECTURES.fullmatch(name):
        words = re.findall(r"\d+(?:\.\d)?", name)
        return Named("", {"kind": "cuda", "arch": [f"sm_{word}" for word in words]}, {})
    if len(parts := re.split(r"\s*[,+;]\s*", name)) > 1 and (levels := _levels(parts)):
        newest = copy.deepcopy(_index()[fold_name(levels[-1])])
        return newest._replace(name=",".join(levels), levels=levels * (len(levels) > 1))
    if re.fullmatch(r"gfx[0-9a-f]+", name.lower()):
        return Named("", {"kind": "rocm", "mcpu": name.lower()}, {})
    return copy.deepcopy(_index().get(fold_name(name)))


def _levels(parts: list[str]) -> tuple[str, ...]:
    """Nothing, unless each part is a CPU."""
    found = [_index().get(fold_name(part)) for part in parts]
    chosen = {each.config.get("mcpu") for each in found if each and each.config["kind"] == "llvm"}
    if not all(each and each.config["kind"] == "llvm" for each in found):
        return ()
    if not chosen <= set(cpus.LEVELS):
        raise invalid(
            f"One library cannot be for {', '.join(parts)}.",
            f"List only levels of x86-64, from {', '.join(cpus.LEVELS)}.",
        )
    return tuple(level for level in cpus.LEVELS if level in chosen)


def unknown(name: str) -> KilnError:
    index = _index()
    close = difflib.get_close_matches(fold_name(name), index, 8, 0.5)
    nearest = list(dict.fromkeys(index[match].name or match for match in close))[:4]
    hint = f"The nearest are {', '.join(nearest)}. " if nearest else ""
    return KilnError(
        "unknown_target",
        f"There is no target called {name[:200]!r}.",
        f"{hint}`tensorkiln targets` lists them. For a card that is not listed, give its "
        "architecture, such as sm_89.",
    )


def fold_name(name: str) -> str:
    """What tells one target from another: "rtx4090" for NVIDIA GeForce RTX 4090."""
    words = re.findall(r"[a-z0-9]+", name.lower())
    return "".join(word for word in words if word not in BRANDS)


@cache
def _index() -> dict[str, Named]:
    """Later sources win, so that a card that we know in full hides TVM's tag for it."""
    facts = tvm_facts()
    entries = [
        Named(mcpu, {"kind": "llvm", "mtriple": f"{arch}-linux-gnu", "mcpu": mcpu}, {})
        for arch in ("aarch64", "x86_64")
        for mcpu in facts[arch]
        if mcpu != "generic"
    ]
    entries += [Named(tag, config, {}) for tag, config in facts["tags"].items()]
    entries += [Named("", {"kind": kind}, {}, (kind,)) for kind in facts["options"]]
    entries += listed()
    index = {fold_name(name): entry for entry in entries for name in (entry.name, *entry.aliases)}
    del index[""]
    for card in nvidia.CARDS:
        if card.name.startswith(("rtx-", "gtx-")):
            index.setdefault(fold_name(card.name[4:]), index[fold_name(card.name)])
    return index
