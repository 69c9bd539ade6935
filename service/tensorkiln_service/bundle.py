"""The files that go with a library in a job's bundle: manifest, records, examples and README."""

from __future__ import annotations

import html
import json
import re
import shlex
from collections.abc import Mapping
from importlib import resources
from string import Template

from tensorkiln.contract.element_types import DLPACK_TYPES
from tensorkiln.contract.manifest_file import HEADER, MANIFEST_FORMAT
from tensorkiln.contract.plain_text import one_line
from tensorkiln.contract.report import Artifact, Report, Signature, TensorInfo
from tensorkiln.targets.runtimes import runtime_of


def companions(job: str, report: Report, digests: Mapping[str, str]) -> dict[str, str]:
    """Each file's text by its name; none for a job with no library. `digests` are of its files."""
    signature, artifact = report.signature, report.artifact
    if signature is None or artifact is None:
        return {}
    manifest = {
        "format": MANIFEST_FORMAT,
        "job": job,
        **report.model_dump(mode="json", include={"model", "signature", "target", "toolchain"}),
        "needs": artifact.needs,
        "verification": report.verification.status,
        "files": dict(digests),
    }
    return {
        "manifest.json": json.dumps(manifest, indent=2),
        "records.jsonl": "".join(f"{each.model_dump_json()}\n" for each in report.tuning.records),
        "example.py": _python_example(signature),
        "example.cc": _cpp_example(signature, runtime_of(report.target).device),
        "README.md": _readme(report, signature, artifact),
        **(_c_files(signature) if artifact.c_entry else {}),
    }


def _c_files(signature: Signature) -> dict[str, str]:
    def describe(tensor: TensorInfo) -> str:
        shape, (code, bits) = signature.typical_shape(tensor), DLPACK_TYPES[tensor.dtype]
        sizes = ", ".join(map(str, shape or [0]))
        return (
            f"      {{.device = {{kDLCPU, 0}}, .dtype = {{{code}, {bits}, 1}}, "
            f".ndim = {len(shape)}, .shape = (int64_t[]){{{sizes}}}}},"
            f"  // {_quote_for_c(tensor.name)}, {tensor.dtype}\n"
        )

    inputs = [describe(each) for each in signature.inputs if each.name not in signature.state]
    outputs = [x.name for x in signature.outputs if x.name not in signature.state.values()]
    example = _fill(
        "example.c",
        input_count=str(len(inputs)),
        output_count=str(len(outputs)),
        inputs="".join(inputs),
        outputs="".join(f"{_quote_for_c(name)}, " for name in outputs),
    )
    return {
        "tensorkiln.h": HEADER.read_text(),
        "example.c": example,
        "check.h": _fill("check.h"),
        "CMakeLists.txt": _fill("CMakeLists.txt"),
    }


def _python_example(signature: Signature) -> str:
    lines = (
        f"    np.zeros({signature.typical_shape(each)}, {_quote(each.dtype)}),"
        f"  # {_quote(each.name)}\n"
        for each in signature.inputs
    )
    return _fill("example.py", inputs="".join(lines))


def _cpp_example(signature: Signature, device: str) -> str:
    def describe(tensor: TensorInfo) -> str:
        return f"{{{', '.join(map(str, signature.typical_shape(tensor)))}}}, {_quote(tensor.dtype)}"

    lines = [f"Upload({describe(each)}),  // {_quote(each.name)}" for each in signature.inputs]
    lines += [f"Weight({_quote(each.name)}, {describe(each)})," for each in signature.weights]
    return _fill(
        "example.cc",
        device=device,
        inputs="".join(f"      {line}\n" for line in lines),
        outputs=", ".join(_quote(each.name) for each in signature.outputs),
    )


def _readme(report: Report, signature: Signature, artifact: Artifact) -> str:
    runtime = runtime_of(report.target)
    packages = [
        shlex.quote(one_line(f"{name}=={report.toolchain[name]}"))
        for name in ("apache-tvm", "apache-tvm-ffi")
        if name in report.toolchain
    ]
    packages += ["safetensors"] * bool(signature.weights)
    packages += map(shlex.quote, runtime.packages)
    return _fill(
        "README.md",
        model=_as_text(report.model.name),
        target=_as_text(report.target.name),
        verification=report.verification.status.replace("_", " "),
        remark=f" {_as_text(reason)}" if (reason := report.verification.reason) else "",
        needs="\n".join(f"- {_as_text(need)}" for need in artifact.needs),
        from_c=_fill("README-c.md") if artifact.c_entry else "",
        signature="\n".join(f"    {one_line(line)}" for line in signature.lines()),
        packages=" ".join(packages),
        libraries=" ".join(f"-l{name}" for name in runtime.libraries),
    )


def _as_text(text: str) -> str:
    """For Markdown, which would take a file's name for HTML, a link or an image."""
    return re.sub(r"[\\`*_\[\]~|$]", r"\\\g<0>", html.escape(one_line(text), quote=False))


def _quote(text: str) -> str:
    """A name comes from the uploaded model, so it must stay a string in both languages."""
    return json.dumps(one_line(text), ensure_ascii=False)


def _quote_for_c(text: str) -> str:
    """Strict C reads ??/ as a backslash, which could end the string."""
    return _quote(text).replace("?", r"\?")


def _fill(name: str, **values: str) -> str:
    template = (resources.files(__package__) / "bundle_templates" / f"{name}.in").read_text()
    return Template(template).substitute(values)
