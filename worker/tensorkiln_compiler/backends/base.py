"""What a back end is: its passes, its candidates, how it compiles and launches, what it needs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import ClassVar

import tvm
from tvm import tirx
from tvm.tirx.build import codegen_build

from tensorkiln.contract.hardware import Hardware, Target
from tensorkiln.contract.manifest import CudaCode
from tensorkiln.contract.problem import Diagnostic
from tensorkiln.contract.sources import Listing
from tensorkiln.contract.spec import DimRange, Precision
from tensorkiln_compiler.backends import serialization
from tensorkiln_compiler.backends.serialization import DeviceModule
from tensorkiln_compiler.ir.graph import Rule
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.lowering.dialect import Dialect
from tensorkiln_compiler.lowering.lower import LoweredUnit, lower
from tensorkiln_compiler.schedules.candidate import Candidate
from tensorkiln_compiler.schedules.choice import Option

Call = Callable[[], object]
ModulePass = Callable[[tvm.IRModule], tvm.IRModule]


class DeviceCompiler:
    """Makes the device's code for one library. Several threads call it at once."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect

    def lower(self, unit: tvm.IRModule, target: tvm.target.Target) -> LoweredUnit:
        return lower(unit, target, self._dialect)

    def generate(self, module: tvm.IRModule, target: tvm.target.Target) -> DeviceModule:
        return serialization.unpack(codegen_build(module, target))

    def written_kernels(self, module: tvm.IRModule) -> list[Callable[[], DeviceModule]]:
        """For each kernel that comes as source and not as TIR, a task that compiles it."""
        return []

    def describe(self) -> CudaCode | None:
        """What the manifest says of all that has been compiled."""
        return None


class Launcher:
    """How a call reaches its kernels. This one launches them one by one."""

    # Whether a call can wait for the kernel that checks its data, and for nothing after it.
    marks_findings: ClassVar[bool] = False

    def __init__(self, diagnostics: Sequence[Diagnostic] = ()) -> None:
        self.diagnostics = diagnostics

    def before_scheduling(self, module: tvm.IRModule) -> tvm.IRModule:
        return module

    def before_planning(self, module: tvm.IRModule) -> tvm.IRModule:
        return module

    def after_planning(self, module: tvm.IRModule) -> tvm.IRModule:
        return module

    def replays_graph(self, lowered: tvm.IRModule) -> bool:
        return False


class Backend(ABC):
    # The most buffers that one kernel may take, which limits fusion.
    most_buffers: ClassVar[int | None] = None
    has_float64: ClassVar[bool] = True
    # On the module that holds the scheduled kernels.
    after_scheduling: ClassVar[Sequence[ModulePass]] = ()
    # MetaSchedule's name for the rules of its search.
    search_rules: ClassVar[str]
    # How long the tuner runs one option of a kernel for.
    trial_seconds: ClassVar[float]
    # For kernels that are compiled where they run: the file in which users get their source.
    source_file: ClassVar[str | None] = None

    def __init__(self, target: Target) -> None:
        self.target = target

    @abstractmethod
    def passes(self, precision: Precision) -> Iterator[Sequence[Rule]]:
        """From the normalized graph to the one that is fused. Each row runs to its end."""

    @property
    @abstractmethod
    def candidates(self) -> Sequence[Candidate]:
        """In order of preference. The last always works."""

    @property
    def replacements(self) -> Sequence[Candidate]:
        """For the kernels that a front end has written out: see `operators/serial.py`."""
        return ()

    def check(self, func: tirx.PrimFunc) -> None:  # noqa: B027  A CPU runs any schedule.
        """Raises if the device could not run this scheduled kernel."""

    def takes(self, kernel: FusedKernel, option: Option) -> bool:
        """Whether a record's settings are safe for a candidate that does not list them here."""
        return True

    def without_libraries(self, hardware: Hardware) -> tuple[str, str] | None:
        """Why no vendor library can be among the candidates, and what to do."""
        message = (
            f"No vendor library is used for {self.target.name}: the library is self-contained."
        )
        return message, 'Leave "libraries" out.'

    @abstractmethod
    def compiler(self, cache: Path | None, *, for_newer_devices: bool) -> DeviceCompiler: ...

    def listing(self, func: tirx.PrimFunc) -> Listing | None:
        """The source of a kernel that is not TIR."""
        return None

    def source_of(self, module: DeviceModule) -> str:
        """For `source_file`."""
        raise NotImplementedError

    @property
    def has_c_entry(self) -> bool:
        """Whether its libraries carry their own runtime, and read weights in their own pages."""
        return False

    def launcher(
        self, module: tvm.IRModule, dims: Mapping[str, DimRange], weights_move: bool
    ) -> Launcher:
        """`weights_move` where they are separate, and so may be elsewhere in each call."""
        return Launcher()

    def repeated(self, call: Call, seconds: float) -> AbstractContextManager[tuple[Call, int]]:
        """For timing one kernel within `seconds`: what to call, and how often that runs it."""
        return nullcontext((call, 1))

    def runtime_need(self) -> str:
        """What TVM's runtime must have that PyPI's lacks, to follow its name."""
        return ""

    def device_needs(self, cuda: CudaCode | None) -> list[str]:
        return []
