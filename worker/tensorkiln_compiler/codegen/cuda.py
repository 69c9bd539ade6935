"""CUDA source to machine code, with no GPU or driver, cached on disk."""

from __future__ import annotations

import hashlib
import os
import re
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tensorkiln.hardware import Target
from tensorkiln.manifest import CudaCode
from tensorkiln.problem import KilnError
from tensorkiln.targets import nvidia
from tensorkiln_compiler.codegen import serialization
from tensorkiln_compiler.codegen.nvrtc import CompileError, Output, load_nvrtc
from tensorkiln_compiler.codegen.serialization import CudaModule, DeviceModule
from tensorkiln_compiler.codegen.source_kernel import SourceKernel

_PRELUDE = Path(__file__).with_name("prelude.cuh").read_text()
_TENSOR_MAP = "struct alignas(64) CUtensorMap { unsigned long long opaque[16]; };\n"
_TVM_PRELUDE = re.compile(r"#ifdef __CUDACC_RTC__\n.*?#include <cuda\.h>\n#endif\n", re.DOTALL)
# No --use_fast_math, which TVM passes: it flushes small numbers to zero and roughens exp and sqrt.
_OPTIONS = ("--std=c++17", "--device-as-default-execution-space", "--disable-warnings")


class CudaCompiler:
    def __init__(self, target: Target, cache: Path | None) -> None:
        self._architectures = target.architectures or [target.resolved["arch"]]
        self._major = nvidia.cuda_major(self._architectures)
        self._nvrtc = load_nvrtc(self._major)
        self._cache = cache / "cuda" if cache else None

    def compile_generated(self, module: DeviceModule) -> DeviceModule:
        parsed = CudaModule.parse(module)
        source = _TVM_PRELUDE.sub("", parsed.code.decode(), count=1)
        outputs = {arch: self._compile(source, arch) for arch in self._architectures}
        return self._pack(parsed.functions, outputs)

    def compile_written(self, kernel: SourceKernel) -> DeviceModule:
        # wgmma and setmaxnreg exist only in Hopper's own, not forward-compatible, instruction set.
        architectures = ["sm_90a" if arch == "sm_90" else arch for arch in self._architectures]
        try:
            outputs = {arch: self._compile(kernel.source, arch) for arch in architectures}
            kernel.check_parameters(outputs[architectures[0]].ptx.decode())
        except (CompileError, ValueError) as error:
            raise KilnError(
                "codegen_failed",
                f"The kernel {kernel.name} does not compile: {str(error).strip()[:1500]}",
                "Run `tensorkiln doctor` on the worker. If it finds nothing, please report this.",
            ) from error
        table = serialization.function_table(kernel.name, kernel.argument_types, kernel.launch_tags)
        return self._pack(table, outputs)

    def describe(self, modules: Sequence[DeviceModule]) -> CudaCode:
        return CudaCode(
            architectures=self._architectures,
            driver_cuda=f"{self._major}.0",
            compiler_cuda=self._nvrtc.version,
        )

    def _pack(self, functions: bytes, outputs: dict[str, Output]) -> DeviceModule:
        return CudaModule("cubin", functions, next(iter(outputs.values())).cubin).pack()

    def _compile(self, source: str, arch: str) -> Output:
        declares_map = re.search(r"(struct|typedef|using)\b[^;(]*\bCUtensorMap\s*[{;=]", source)
        tensor_map = _TENSOR_MAP if "CUtensorMap" in source and not declares_map else ""
        source = f"{_PRELUDE}{tensor_map}#line 1\n{source}"
        options = (f"--gpu-architecture={arch}", *_OPTIONS)
        if self._cache is None:
            return self._nvrtc.compile(source, options)
        key = hashlib.sha256(repr((self._nvrtc.identity, options, source)).encode()).hexdigest()
        entry = self._cache / key[:2] / key
        output = _read_entry(entry)
        if output is None:
            output = self._nvrtc.compile(source, options)
            _write_entry(entry, output)
        return output


def _read_entry(path: Path) -> Output | None:
    """An entry is its own digest, the cubin's length, the cubin and the PTX."""
    try:
        data = path.read_bytes()
    except OSError:
        return None
    if hashlib.sha256(data[32:]).digest() != data[:32]:
        return None
    reader = serialization.Reader(data[32:])
    return Output(reader.string(), reader.read())


def _write_entry(path: Path, output: Output) -> None:
    body = len(output.cubin).to_bytes(8, "little") + output.cubin + output.ptx
    # A cache that is full or read-only costs time, not the build.
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(body).digest() + body)
        os.replace(file.name, path)
