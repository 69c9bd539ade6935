"""The files that go with a library in a job's bundle: manifest, records, examples and README."""

from __future__ import annotations

import html
import json
import re
import shlex
from collections.abc import Mapping
from importlib import resources
from string import Template

from tensorkiln.contract.manifest import MANIFEST_FORMAT
from tensorkiln.contract.plain_text import one_line
from tensorkiln.contract.report import Report, Signature, TensorInfo
from tensorkiln.targets.runtimes import runtime_of


def companions(report: Report, digests: Mapping[str, str]) -> dict[str, str]:
    """Each file's text by its name; none for a job with no library. `digests` are of its files."""
    signature, artifact = report.signature, report.artifact
    if signature is None or artifact is None:
        return {}
    manifest = {
        "format": MANIFEST_FORMAT,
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
        "README.md": _readme(report, signature, artifact.needs),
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


def _readme(report: Report, signature: Signature, needs: list[str]) -> str:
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
        needs="\n".join(f"- {_as_text(need)}" for need in needs),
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


def _fill(name: str, **values: str) -> str:
    template = (resources.files(__package__) / "bundle_templates" / f"{name}.in").read_text()
    return Template(template).substitute(values)
