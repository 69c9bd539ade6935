"""From a target as given to a whole one, with a diagnostic for each repair."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Sequence
from typing import Any

from tensorkiln.contract.hardware import Hardware, Target
from tensorkiln.contract.problem import KilnError
from tensorkiln.targets import cpus, names, nvidia, other_gpus
from tensorkiln.targets.draft import Config, Draft, invalid, suggest, tvm_facts
from tensorkiln.targets.tools import check_buildable

_TEXT_OPTIONS = {"kind", "arch", "mcpu", "mtriple", "mabi", "mfloat-abi", "device_type"}
_TEXT_OPTIONS |= {"device_name", "driver_name"}
# TVM derives these, or they only label the target.
_DERIVED = re.compile(r"tag|keys|model|device|target_device_type|feature\..*")
_RUNS_LOCALLY = "asks about the machine that builds, not the one that runs"
_IGNORED = {
    "libs": "names vendor libraries, which the spec's `libraries` chooses",
    "cl-opt": "sets LLVM options for a whole worker process",
    "fast-math": "would change the results",
    "from_device": _RUNS_LOCALLY,
    "jit": _RUNS_LOCALLY,
    "system-lib": "is gone from TVM",
    "link-params": "is gone from TVM",
    "runtime": "is gone from TVM",
}


def resolve(given: str | dict[str, Any], fleet: Sequence[Hardware]) -> Target:
    """Complete and repair a name, an old-style string or a TVM target object."""
    target = complete(given, fleet)
    check_buildable(target, fleet)
    return target


def complete(given: str | dict[str, Any], fleet: Sequence[Hardware]) -> Target:
    draft = Draft({}, fleet)
    named = _read(given, draft)
    host = draft.config.pop("host", None)
    if draft.config["kind"] == "llvm":
        cpus.complete(draft)
    else:
        if host is not None and (machine := _read_host(host, draft)):
            draft.config["host"] = machine
        family = nvidia if draft.config["kind"] == "cuda" else other_gpus
        family.complete(draft, named=named)
        # The host code only launches kernels, so it loses nothing by running on any PC.
        cpus.complete_machine(draft.config.setdefault("host", {"kind": "llvm"}))
    return Target(
        given=given,
        resolved=dict(sorted(draft.config.items())),
        name=draft.name,
        key=draft.key,
        limits=draft.limits,
        architectures=draft.architectures,
        repairs=draft.repairs,
    )


def _read(given: Any, draft: Draft) -> bool:
    """Fill in the draft's config. Returns whether a name, not a list of options, chose it."""
    options = _parse(given, draft) if isinstance(given, str) else given
    if not isinstance(options, dict):
        raise invalid(f"{given!r} is not a target.", "Give a name or a TVM target object.")
    kind, tag = options.get("kind"), options.get("tag")
    head = tag if isinstance(tag, str) and tag and (not kind or names.look_up(tag)) else kind
    if not isinstance(head, str) or not head.strip():
        raise invalid(
            "The target has no name and no `kind`.",
            'Give a name, such as native or h100, or an object: {"kind": "cuda", "arch": "sm_90"}.',
        )
    entry = names.look_up(head.strip())
    if entry is None:
        raise names.unknown(head)
    if entry.config["kind"] not in tvm_facts()["options"]:
        raise KilnError(
            "target_unsupported",
            f"TensorKiln does not build for {entry.config['kind']} targets such as {head!r}.",
            "`tensorkiln targets` lists those that it does.",
        )
    extra = _check_options(entry.config["kind"], options, draft)
    if entry.levels and extra.keys() & {"mcpu", "mattr", "mtriple"}:
        raise invalid(f"{head!r} names several CPUs, so it takes no features.", "Name one CPU.")
    draft.config, draft.architectures = entry.config | extra, list(entry.levels)
    if all(entry.config.get(name) == extra[name] for name in extra.keys() & {"arch", "mcpu"}):
        draft.name, draft.limits = entry.name, entry.limits
    return head not in tvm_facts()["options"] or not (extra or isinstance(given, dict))


def _parse(text: str, draft: Draft) -> Any:
    text = text.strip()
    start = re.search(r"\s--?[A-Za-z]", text)
    try:
        if text.startswith("{"):
            return json.loads(text)
        if start is None:
            return {"kind": text}
        words = shlex.split(text[start.start() :])
    except (ValueError, RecursionError) as error:
        raise invalid(f"The target cannot be read: {error}.", "Check its quotes.") from error
    options: Config = {"kind": text[: start.start()]}
    while words:
        name, equals, value = words.pop(0).lstrip("-").partition("=")
        if not equals:
            value = words.pop(0) if words and not words[0].startswith("-") else "1"
        options[name] = value
    draft.repair(
        "target_string_converted",
        f"TVM no longer reads strings like {text!r}, so it was converted.",
        f"Write it as {json.dumps(options)}.",
    )
    return options


def _check_options(kind: str, options: Config, draft: Draft) -> Config:
    known = tvm_facts()["options"][kind]
    spellings = {name.replace("_", "-"): name for name in known}
    checked = {}
    for given, value in options.items():
        name = spellings.get(given.replace("_", "-"), given)
        reason = _IGNORED.get("fast-math" if name.startswith("fast-math") else name)
        if name == "kind" or value is None or _DERIVED.fullmatch(name):
            continue
        if reason:
            message = f"The target's `{name}` was left out: it {reason}."
            draft.repair("target_option_ignored", message, f"Remove `{name}`.", "warning")
        elif name in known:
            checked[name] = _convert(name, value)
        else:
            raise invalid(
                f"A {kind} target has no option {given!r}.",
                f"{suggest(given, known)}Correct or remove it.",
            )
    return checked


def _convert(name: str, value: Any) -> Any:
    if name == "host" or (name in _TEXT_OPTIONS and isinstance(value, str)):
        return value
    if name in ("mattr", "arch"):
        words = [value] if isinstance(value, str) else value
        if isinstance(words, list) and (words or name == "mattr"):
            return [str(word) for word in words]
        wanted = "a string or a list of strings"
    elif name in _TEXT_OPTIONS:
        wanted = "a string"
    elif name.startswith("supports_"):
        if (word := str(value).lower()) in ("true", "false", "0", "1"):
            return word in ("true", "1")
        wanted = "true or false"
    else:
        least = 0 if name in ("opt-level", "l2_cache_size_bytes") else 1
        if re.fullmatch(r"[0-9]{1,18}", str(value)) and int(value) >= least:
            return int(value)
        wanted = f"a whole number, at least {least}"
    raise invalid(f"The target's `{name}` is {value!r}.", f"It must be {wanted}.")


def _read_host(given: Any, device: Draft) -> Config | None:
    host = Draft({}, device.fleet, repairs=device.repairs)
    if given not in ("c", "stackvm"):
        _read(given, host)
    if host.config.get("kind") != "llvm":
        device.repair(
            "target_host_replaced",
            f"The host was given as {given!r}, but the host is the CPU that launches the "
            "kernels. The default for this GPU was used instead.",
            "Leave `host` out, or name a CPU, such as x86-64 or aarch64.",
            "warning",
        )
        return None
    host.config.pop("host", None)
    if host.config.get("mcpu") == "native":
        cpus.complete(host)
    return host.config if len(host.config) > 1 else None
