"""Checks and times the library of a bundle on this host."""

from __future__ import annotations

import json
import shutil
import socket
import time
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tensorkiln.contract.check_file import Entry, Role, unpack
from tensorkiln.contract.host_check import LONGEST_FINDING, MOST_FINDINGS, HostCheck
from tensorkiln.contract.manifest import WEIGHTS_FILE
from tensorkiln.contract.plain_text import one_line
from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.protocol import CHECK, LIBRARY
from tensorkiln.contract.speed import latency_of
from tensorkiln.files.reading import digest_of_file, open_source
from tensorkiln.loading.model import Model, Opening
from tensorkiln.loading.opening import open_model
from tensorkiln.targets.fleet import name_of_device
from tensorkiln.targets.probe import probe

_SECONDS, _LEAST_CALLS, _MOST_CALLS = 1, 3, 1000
_AGAIN = "Give the zip archive from /v1/jobs/ID/bundle, or the folder that it was unpacked in."


class Bundle(NamedTuple):
    folder: Path
    job: str | None
    library: str


def open_bundle(path: Path, scratch: Path) -> Bundle:
    """From an archive, which is unpacked in `scratch`, or a folder. Its digests are checked."""
    folder = path if path.is_dir() else _unzipped(path, scratch)
    try:
        manifest = json.loads((folder / "manifest.json").read_bytes())
        digests = {name: manifest["files"].get(name) for name in (LIBRARY, WEIGHTS_FILE, CHECK)}
        job = manifest.get("job")
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        detail = f"{path} has no readable manifest.json, so it is no bundle of a built library."
        raise KilnError("invalid_bundle", detail, _AGAIN) from None
    if not digests[CHECK]:
        raise KilnError(
            "nothing_to_check",
            f"{path} has no {CHECK}. Its verification was {manifest.get('verification')}.",
            "Build again with verification on. docs/production.md lists the models that get none.",
        )
    for name, digest in digests.items():
        if digest or name == LIBRARY:
            with open_source(folder / name) as file:
                if digest_of_file(file) != digest:
                    detail = f"{name} of {path} does not have the digest that its manifest lists."
                    raise KilnError("invalid_bundle", detail, "Download the bundle again.")
    return Bundle(folder, job and str(job), digests[LIBRARY])


def _unzipped(path: Path, scratch: Path) -> Path:
    """Only the members with known names, so that none is written elsewhere."""
    try:
        with open_source(path) as file, zipfile.ZipFile(file) as archive:
            for name in {"manifest.json", LIBRARY, WEIGHTS_FILE, CHECK} & set(archive.namelist()):
                with archive.open(name) as member, (scratch / name).open("wb") as copy:
                    shutil.copyfileobj(member, copy)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError) as error:
        raise KilnError("invalid_bundle", f"{path} cannot be unpacked: {error}.", _AGAIN) from None
    return scratch


def check_bundle(bundle: Bundle, device: int) -> HostCheck:
    """Raises if the library does not load here."""
    key, entries = unpack((bundle.folder / CHECK).read_bytes())
    with open_model(bundle.folder / LIBRARY, Opening(device=device, key=key)) as model:
        given = (each for each in entries if each.role in (Role.INPUT, Role.STATE))
        inputs = {each.name: _as_called(model, each) for each in given}
        try:
            findings = list(_mismatches(model, model.run(inputs), entries))
        except KilnError as error:
            findings = [error.problem.detail]
        target = model.manifest.target
        name = name_of_device(target, probe(), device) or target.name
        latency = None if findings else latency_of(_time_calls(model, inputs), name)
    return HostCheck(
        library=bundle.library,
        host=one_line(socket.gethostname())[:200] or "unnamed",
        device=one_line(name)[:200],
        passed=not findings,
        findings=[one_line(each)[:LONGEST_FINDING] for each in findings[:MOST_FINDINGS]],
        median_ms=latency.median_ms if latency else None,
        spread_ms=latency.spread_ms if latency else None,
    )


def _as_called(model: Model, entry: Entry) -> Any:
    if entry.name not in model.signature.optional:
        return entry.array
    return entry.array[0, ...] if len(entry.array) else None


def _mismatches(model: Model, outputs: dict[str, Any], entries: Sequence[Entry]) -> Iterator[str]:
    results = {Role.OUTPUT: outputs, Role.NEXT_STATE: model.state}
    for each in (each for each in entries if each.role in results):
        got = results[each.role][each.name]
        shape = model.signature.returned_shape(each.name, each.array.shape)
        if (got is None) != (shape is None):
            yield f"{each.name!r} is {'absent' if got is None else 'present'}, and should not be"
        elif shape is not None:
            check = replace(each, array=each.array.reshape(shape)).judge(got)
            if not check.passed:
                yield f"{each.name!r} {check.detail}"


def _time_calls(model: Model, inputs: dict[str, Any]) -> list[float]:
    times: list[float] = []
    while len(times) < _LEAST_CALLS or (sum(times) < _SECONDS and len(times) < _MOST_CALLS):
        start = time.perf_counter()
        model.run(inputs)
        times.append(time.perf_counter() - start)
    return times
