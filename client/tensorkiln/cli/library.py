"""The commands that take a library. Every command imports this, so it imports little."""

from __future__ import annotations

import argparse
import json
import statistics
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorkiln.cli.jobs import print_table
from tensorkiln.cli.printing import print_json, say
from tensorkiln.cli.service import connect, talks_to_service
from tensorkiln.contract.problem import KilnError

if TYPE_CHECKING:
    from tensorkiln.contract.job import Job
    from tensorkiln.contract.manifest import Origin
    from tensorkiln.loading import Model


def inspect(parser: argparse.ArgumentParser) -> None:
    """Show what a library is, takes, returns and needs, without loading it."""
    parser.add_argument("library", type=Path)
    talks_to_service(parser, _inspect, if_asked="list the jobs that built these bytes")


def run(parser: argparse.ArgumentParser) -> None:
    """Run a library on this machine."""
    add = parser.add_argument
    add("library", type=Path)
    add("--inputs", type=Path, metavar="X.npz", help="or .npy; without it, seeded inputs")
    add("--dim", action="append", default=[], metavar="NAME=SIZE", help="for seeded inputs")
    add("-o", "--output", type=Path, metavar="Y.npz", help="save the outputs, by name")
    add("--weights", type=Path, metavar="FILE", help="a checkpoint, for separate weights")
    add("--device", type=int, default=0, metavar="N", help="which GPU (0)")
    add("--seed", type=int, metavar="N", help="repeat the numbers that the model itself draws")
    add("--repeat", type=int, default=0, metavar="N", help="time this many further calls")
    add("--profile", action="store_true", help="time each kernel, and name its nodes")
    parser.set_defaults(run=_run)


def weights(parser: argparse.ArgumentParser) -> None:
    """Turn a new checkpoint into the weights file of a library, without compiling."""
    parser.add_argument("library", type=Path)
    parser.add_argument("checkpoint", type=Path, help="a safetensors, .npz or ONNX file")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE")
    parser.set_defaults(run=_weights)


def triton(parser: argparse.ArgumentParser) -> None:
    """Put a library into a model repository of Triton Inference Server."""
    add = parser.add_argument
    add("library", type=Path)
    add("-o", "--output", type=Path, required=True, metavar="REPOSITORY/NAME", help="a new folder")
    add(
        "--max-batch", type=_count, metavar="N", help="join requests up to this many rows; 0: never"
    )
    parser.set_defaults(run=_triton)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a count of rows")
    return int(text)


def _triton(options: argparse.Namespace) -> None:
    from tensorkiln.loading.triton_repository import write_model

    say(write_model(options.library, options.output, options.max_batch), f"Wrote {options.output}")


def _weights(options: argparse.Namespace) -> None:
    from tensorkiln.loading.weights import write_weights

    count = write_weights(options.library, options.checkpoint, options.output)
    say(f"Wrote {count} tensors to {options.output}")


def _inspect(options: argparse.Namespace) -> None:
    from tensorkiln.contract.manifest import read_manifest
    from tensorkiln.loading.fit import check_hardware
    from tensorkiln.targets.devices import is_probed

    manifest = read_manifest(options.library)
    jobs = _jobs_that_built(options) if options.server else None
    if options.json:
        fields = manifest.model_dump(mode="json", exclude={"initial_state", "recipe"})
        named = [step.weight.model_dump() for step in manifest.recipe.steps if step.weight]
        if jobs is not None:
            fields["jobs"] = [job.model_dump(mode="json") for job in jobs]
        print_json(fields | {"checkpoint": named, "library_id": manifest.recipe.library_id})
        return
    lines = [f"target  {manifest.target.name} ({manifest.target.key})"]
    lines += _spell_origin(manifest.origin) if manifest.origin else []
    lines += manifest.signature.lines() if manifest.signature else []
    lines += [f"needs   {need}" for need in manifest.needs]
    built_by = (f"{name} {manifest.toolchain[name]}" for name in ("tensorkiln", "apache-tvm"))
    lines.append(f"built   by {' and '.join(built_by)}")
    try:
        check_hardware(manifest, 0)
        if is_probed(manifest.target):
            lines.append("here    This machine's hardware can run it.")
    except KilnError as error:
        lines.append(f"here    {error}")
    say(*lines)
    if jobs:
        print_table(jobs)
    elif jobs is not None:
        say("No job that the project still has built these bytes.")


def _spell_origin(origin: Origin) -> list[str]:
    about = origin.metadata.model_dump(exclude_defaults=True)
    pairs = [*about.pop("custom_metadata_map", {}).items(), *about.items()]
    lines = [f"model   sha256:{origin.sha256}", f"spec    {json.dumps(origin.spec)}"]
    for name, value in pairs:
        text = f"{name}: {value}"
        lines.append(f"about   {text[:200]}{' ... (--json has all)' * (len(text) > 200)}")
    return lines


def _jobs_that_built(options: argparse.Namespace) -> list[Job]:
    from tensorkiln.files.reading import digest_of_file, open_source

    with open_source(options.library) as file, connect(options) as client:
        return client.jobs(library=digest_of_file(file), limit=1000)


def _run(options: argparse.Namespace) -> None:
    from tensorkiln.files.arrays import write_arrays
    from tensorkiln.files.replacing import replacing
    from tensorkiln.loading import load

    model = load(options.library, weights=options.weights, device=options.device, seed=options.seed)
    given = options.inputs
    inputs = _given_inputs(model, given) if given else _seeded_inputs(model, options.dim)
    if options.output:
        _check_output(options, model)
    outputs = {name: array for name, array in model.run(inputs).items() if array is not None}
    for name, array in outputs.items():
        first = " ".join(f"{value:g}" for value in array.ravel()[:6].astype(float))
        say(f"{name}: {array.dtype} {list(array.shape)}  {first}{' ...' * (array.size > 6)}")
    if options.output:
        with replacing(options.output) as file:
            write_arrays(file, outputs)
    times = []
    for _ in range(options.repeat):
        start = time.perf_counter()
        model.run(inputs)
        times.append(1000 * (time.perf_counter() - start))
    if times:
        print(f"{statistics.median(times):.3f} ms a call with copies (median of {len(times)})")
    if options.profile:
        from tensorkiln.cli.kernel_times import print_kernel_times

        model.close()
        print_kernel_times(options, inputs)


def _check_output(options: argparse.Namespace, model: Model) -> None:
    from tensorkiln.files.destinations import check_apart, check_writable
    from tensorkiln.loading.stamps import places_beside
    from tensorkiln.loading.tensors import files_of

    # A checkpoint's constants are read from beside the library too.
    beside = places_beside(options.library) if model.signature.weights else []
    checkpoint = files_of(options.weights) if options.weights else []
    check_writable(options.output)
    sources = [options.library, options.inputs, *filter(Path.exists, beside), *checkpoint]
    check_apart([options.output], sources)


def _given_inputs(model: Model, path: Path) -> dict[str, Any]:
    from tensorkiln.loading.samples import read_samples

    try:
        return read_samples(path, model.signature, optional=model.signature.state)[0]
    except KilnError as error:
        raise KilnError("invalid_input", error.problem.detail, error.problem.fix) from None


def _seeded_inputs(model: Model, dims: list[str]) -> dict[str, Any]:
    """Integers are all 1: a valid token id, and a mask that hides nothing."""
    import numpy as np

    from tensorkiln.loading.dlpack import dtype_named

    signature = model.signature.model_copy(deep=True)
    for word in dims:
        name, _, size = word.partition("=")
        if name not in signature.dims or not size.isdecimal() or not int(size):
            symbols = ", ".join(signature.dims) or "none"
            raise KilnError(
                "invalid_input",
                f"--dim {word} gives no symbol a size.",
                f"Write NAME=SIZE, with a size of at least 1. This library's symbols: {symbols}.",
            )
        signature.dims[name].typical = int(size)
    random = np.random.default_rng(0)
    inputs = {}
    for each in model.inputs:
        shape = signature.typical_shape(each)
        values = random.standard_normal(shape) if "float" in each.dtype else np.ones(shape)
        inputs[each.name] = np.asarray(values).astype(dtype_named(each.dtype))
    return inputs
