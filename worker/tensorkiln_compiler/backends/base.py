"""What a back end is: its passes, its candidates, how it compiles and launches, what it needs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import tvm
from tvm import tirx
from tvm.tirx.build import codegen_build

from tensorkiln.contract.hardware import Hardware, Target
from tensorkiln.contract.manifest import CudaCode
from tensorkiln.contract.problem import Diagnostic
from tensorkiln.contract.sources import Listing
from tensorkiln.contract.spec import Precision
from tensorkiln.targets import cpus
from tensorkiln.targets.tools import host_of
from tensorkiln_compiler.backends import serialization
from tensorkiln_compiler.backends.eight_bits import EightBits, unavailable
from tensorkiln_compiler.backends.serialization import DeviceModule
from tensorkiln_compiler.ir.graph import Rule
from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.lowering.dialect import Dialect
from tensorkiln_compiler.lowering.lower import LoweredUnit, lower
from tensorkiln_compiler.passes.fuse_kernels import Origins
from tensorkiln_compiler.passes.join_reductions import Suits
from tensorkiln_compiler.schedules.candidate import Candidate
from tensorkiln_compiler.schedules.choice import Option

# The names of the kernels that `DeviceCompiler.latch` and `pick` make.
LATCH, PICK = "tensorkiln_latch", "tensorkiln_pick"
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

    def latch(self) -> DeviceModule | None:
        """The kernel that hands a finding to the host. Without one, a call waits for each check."""
        return None

    def pick(self) -> DeviceModule | None:
        """The kernel that picks a language model's tokens. Without one, the host does."""
        return None

    def describe(self) -> CudaCode | None:
        """What the manifest says of all that has been compiled."""
        return None


class Backend(ABC):
    has_float64: ClassVar[bool] = True
    # On the module that holds the scheduled kernels.
    after_scheduling: ClassVar[Sequence[ModulePass]] = ()
    # MetaSchedule's name for the rules of its search.
    search_rules: ClassVar[str]
    # How long the tuner runs one option of a kernel for.
    trial_seconds: ClassVar[float]
    # For kernels that are compiled where they run: the file in which users get their source.
    source_file: ClassVar[str | None] = None
    # The folder of `runtime/` that launches its kernels: see `runtime/device/driver.h`.
    driver: ClassVar[str | None] = None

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
    def most_buffers(self) -> int | None:
        """That one kernel may take, which limits fusion."""
        return None

    @property
    def joins_reductions(self) -> Suits | None:
        """Which reductions go into one kernel with the work around them."""
        return None

    @property
    def replacements(self) -> Sequence[Candidate]:
        """For the kernels that a front end has written out: see `operators/serial.py`."""
        return ()

    def eight_bits(self, precision: Precision) -> EightBits:
        """For `int8` or `fp8`. Raises if the target would gain nothing."""
        fix = 'Set "precision" to "fp16". A model that is quantized already builds as it is.'
        raise unavailable(self.target, precision, "eight-bit kernels in TensorKiln", fix)

    def remarks_on(self, precision: Precision) -> list[Diagnostic]:
        return []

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
        """Whether its libraries carry their own runtime, which is for Linux."""
        return (self.target.is_cpu or bool(self.driver)) and not cpus.is_macos(host_of(self.target))

    def as_one_graph(self, module: tvm.IRModule, input_count: int) -> tvm.IRModule | None:
        """The fused module arranged for the driver to replay its kernels together, if it can."""
        return None

    def join_kernels(
        self, module: tvm.IRModule, nodes: Origins, sizes: Mapping[str, int]
    ) -> tuple[tvm.IRModule, Origins]:
        """For those that TVM's fusion leaves apart."""
        return module, nodes

    def runtime_need(self) -> str:
        """What TVM's runtime must have that PyPI's lacks, to follow its name."""
        return ""

    def device_needs(self, cuda: CudaCode | None) -> list[str]:
        return []
