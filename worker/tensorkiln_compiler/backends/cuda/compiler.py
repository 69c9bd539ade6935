"""CUDA source to machine code, with no GPU or driver, cached on disk."""

from __future__ import annotations

import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx

from tensorkiln.contract.hardware import Target
from tensorkiln.contract.manifest import CudaCode
from tensorkiln.contract.problem import KilnError
from tensorkiln.targets import nvidia, toolchain
from tensorkiln_compiler.backends import serialization
from tensorkiln_compiler.backends.base import LATCH, PICK, DeviceCompiler
from tensorkiln_compiler.backends.cuda import fatbin
from tensorkiln_compiler.backends.cuda.nvrtc import CompileError, Output, load_nvrtc
from tensorkiln_compiler.backends.cuda.source import template
from tensorkiln_compiler.backends.cuda.source_kernel import SourceKernel, attached
from tensorkiln_compiler.backends.host_source import RUNTIME
from tensorkiln_compiler.backends.serialization import CodeModule, DeviceFunction, DeviceModule
from tensorkiln_compiler.lowering.dialect import Dialect
from tensorkiln_compiler.lowering.opaque import Expr

_PRELUDE = Path(__file__).with_name("prelude.cuh").read_text()
_TENSOR_MAP = "struct alignas(64) CUtensorMap { unsigned long long opaque[16]; };\n"
_WAIT = 'asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");'
_MENDS = (
    # Our prelude replaces TVM's, which includes libcu++.
    (r"(?s)#ifdef __CUDACC_RTC__\n  #include <cuda/std/cstdint>.*?<cuda\.h>\n#endif\n", ""),
    # Since CUDA 12.2, cuda_fp16.h also serves the cards that TVM hides it from.
    (r"\(__CUDA_ARCH__ >= 530\)", "1"),
    # TVM defines this by the compiler's version, but it is the header's that counts.
    (r"CUDA_UNSUPPORTED_HALF_MATH_UNARY\(htanh, tanhf\)", ""),
    # A reinterpreted constant, as in bfloat16 arithmetic before sm_80; see the prelude.
    (r"(\(\*\(\w+ \*\)\()&\(", r"\1address_of("),
)
# No --use_fast_math, which TVM passes: it flushes small numbers to zero and roughens exp and sqrt.
_OPTIONS = ("--std=c++17", "--device-as-default-execution-space", "--disable-warnings")


def pick_source() -> str:
    shared = (RUNTIME / "device" / "picking.h").read_text()
    return "\n".join([template("ptx.cuh"), template("common.cuh"), shared, template("pick.cu")])


class _Prelude(Dialect):
    """Calls the functions of prelude.cuh."""

    def extreme(self, node: Any) -> Expr:
        name = "max_nan" if isinstance(node, tirx.Max) else "min_nan"
        return tirx.call_pure_extern(str(node.ty.dtype), name, node.a, node.b)

    def quiet(self, value: Expr) -> Expr:
        return tirx.call_pure_extern(str(value.ty.dtype), "quiet_nan", value)


class CudaCompiler(DeviceCompiler):
    def __init__(self, target: Target, cache: Path | None, *, for_newer_cards: bool) -> None:
        super().__init__(_Prelude())
        self._architectures = target.architectures or [target.resolved["arch"]]
        self._major = nvidia.cuda_major(self._architectures)
        self._nvrtc = load_nvrtc(self._major)
        self._cache = cache / "cuda" if cache else None
        # A board's GPU is never replaced. Without nvFatbin, one cubin is all that a module holds.
        self._with_ptx = (
            for_newer_cards
            and self._architectures[-1] not in nvidia.BOARD_CPUS
            and _has_fatbin(self._major)
        )
        self._overlaps = nvidia.arch_number(self._architectures[0]) >= 90
        self._hopper_only = False
        self._shared_bytes = [0]

    def generate(self, module: tvm.IRModule, target: tvm.target.Target) -> DeviceModule:
        parsed = CodeModule.parse(super().generate(module, target))
        source = parsed.code.decode()
        for pattern, replacement in _MENDS:
            source = re.sub(pattern, replacement, source)
        functions = parsed.functions
        if self._overlaps:
            source, functions = _start_early(source), [*map(_overlapping, functions)]
        outputs = {arch: self._compile(source, arch) for arch in self._architectures}
        return self._pack(functions, outputs)

    def written_kernels(self, module: tvm.IRModule) -> list[Callable[[], DeviceModule]]:
        kernels = {each for func in module.functions.values() for each in attached(func)}
        return [partial(self.compile_written, kernel) for kernel in sorted(kernels)]

    def compile_written(self, kernel: SourceKernel) -> DeviceModule:
        # wgmma and setmaxnreg exist only in Hopper's own, not forward-compatible, instruction set.
        architectures = ["sm_90a"] if self._architectures == ["sm_90"] else self._architectures
        try:
            outputs = {arch: self._compile(kernel.source, arch) for arch in architectures}
            kernel.check_parameters(outputs[architectures[0]].ptx.decode())
        except (CompileError, ValueError) as error:
            raise KilnError(
                "codegen_failed",
                f"The kernel {kernel.name} does not compile: {str(error).strip()[:1500]}",
                "Run `tensorkiln doctor` on the worker. If it finds nothing, please report this.",
            ) from error
        if architectures[-1].endswith("a"):
            self._hopper_only = True
        self._shared_bytes.append(kernel.shared_bytes)
        function = DeviceFunction(kernel.name, kernel.argument_types, kernel.launch_tags)
        return self._pack([function], outputs)

    def latch(self) -> DeviceModule:
        return self._for_runtime(LATCH, template("latch.cu"))

    def pick(self) -> DeviceModule:
        return self._for_runtime(PICK, pick_source())

    def _for_runtime(self, name: str, source: str) -> DeviceModule:
        """A kernel that only the library's own runtime launches, which knows its arguments."""
        outputs = {arch: self._compile(source, arch) for arch in self._architectures}
        tags = [serialization.DEPENDENT_LAUNCH] * self._overlaps
        return self._pack([DeviceFunction(name, (), tags)], outputs)

    def describe(self) -> CudaCode:
        """All that has been compiled so far."""
        return CudaCode(
            architectures=self._architectures,
            ptx=self._architectures[-1] if self._with_ptx and not self._hopper_only else None,
            shared_bytes=max(self._shared_bytes),
            driver_cuda=f"{self._major}.0",
            compiler_cuda=self._nvrtc.version,
        )

    def _pack(
        self, functions: Sequence[DeviceFunction], outputs: dict[str, Output]
    ) -> DeviceModule:
        newest = list(outputs)[-1]
        ptx = {newest: outputs[newest].ptx} if self._with_ptx and not newest.endswith("a") else {}
        if len(outputs) == 1 and not ptx:
            return CodeModule("cubin", functions, outputs[newest].cubin).pack("cuda")
        cubins = {arch: output.cubin for arch, output in outputs.items()}
        return CodeModule("fatbin", functions, fatbin.pack(self._major, cubins, ptx)).pack("cuda")

    def _compile(self, source: str, arch: str) -> Output:
        declares_map = re.search(r"(struct|typedef|using)\b[^;(]*\bCUtensorMap\s*[{;=]", source)
        tensor_map = _TENSOR_MAP if "CUtensorMap" in source and not declares_map else ""
        # CUDA 12's headers count on NVRTC to provide this, which NVRTC 11 does not.
        nv_target = "#include <nv/target>\n" if self._major == 11 else ""
        source = f"{_PRELUDE}{nv_target}{tensor_map}#line 1\n{source}"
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


def _start_early(source: str) -> str:
    """Has each of TVM's kernels wait for the one before it, as `wait_for_inputs` does in ours.

    Reads through a `__restrict__` pointer count as constant, and could move above the wait.
    """
    source = source.replace(" __restrict__", "")
    changed, count = re.subn(r'(?m)^extern "C" __global__ .*\) \{$', rf"\g<0>\n  {_WAIT}", source)
    assert count == len(set(re.findall(r"__global__ .* (\w+)\(", source)))
    return changed


def _overlapping(function: DeviceFunction) -> DeviceFunction:
    """Shared memory's tag must stay the last."""
    tags = [*function.launch_tags, serialization.DEPENDENT_LAUNCH]
    return function._replace(launch_tags=sorted(tags, key=serialization.DYNAMIC_SHARED.__eq__))


def _has_fatbin(major: int) -> bool:
    try:
        return major > 11 and bool(toolchain.nvfatbin_library(major))
    except KilnError:
        return False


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
