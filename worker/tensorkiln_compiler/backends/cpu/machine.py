"""What the CPU kernels need to know of their target."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tensorkiln.contract.hardware import Target
from tensorkiln.targets import cpus
from tensorkiln_compiler.ir.kernel import FusedKernel

# Waking the thread pool costs about as much as this many vector instructions.
_PARALLEL_INSTRUCTIONS = 16384
_GROWTH = 32


@dataclass(frozen=True)
class Machine:
    lanes: int
    """The fp32 values in a vector register."""
    registers: int
    cores: int
    is_x86: bool
    features: frozenset[str]

    @staticmethod
    def of(target: Target) -> Machine:
        return Machine(
            lanes=int(target.limits["vector_bits"]) // 32,
            registers=int(target.limits["vector_registers"]),
            cores=int(target.limits["cores"]),
            is_x86=cpus.architecture(target.resolved) == "x86_64",
            features=frozenset(cpus.required_features(target.resolved)),
        )

    def panel_width(self, columns: int) -> int:
        """The columns of a register tile: as many as the registers hold, with little padding."""
        most = self.registers // 8
        vectors = -(-columns // self.lanes)
        panels = -(-vectors // most)
        return -(-vectors // panels) * self.lanes

    def most_rows(self, width: int) -> int:
        """The rows of a register tile that leave room for a row of the panel and a broadcast."""
        vectors = width // self.lanes
        # Without a fused multiply-add, the product needs a register too.
        spare = 2 if not self.is_x86 or "fma" in self.features else 3
        return min(8, (self.registers - vectors - spare) // vectors)

    def for_integers(self) -> Machine:
        """The first CPUs with each vector width had it for floating point only."""
        if not self.is_x86:
            return self
        lanes = 16 if "avx512bw" in self.features else 8 if "avx2" in self.features else 4
        return replace(self, lanes=min(lanes, self.lanes))

    @property
    def multiplies_bytes(self) -> bool:
        """Whether one instruction sums four products of bytes, exactly."""
        needed = {16: "avx512vnni", 8: "avxvnni"}.get(self.for_integers().lanes)
        return (needed if self.is_x86 else "dotprod") in self.features

    @property
    def multiplies_bfloat16(self) -> bool:
        """Whether one instruction adds two products of bfloat16 to each sum in fp32."""
        if self.is_x86:
            return "avx512bf16" in self.features and self.lanes >= 8
        return "bf16" in self.features and self.lanes == 4

    def byte_type(self, dtype: str, zero: int) -> str:
        """That of the steps which such an instruction multiplies by int8 weights."""
        if not self.multiplies_bytes:
            return dtype
        return "uint8" if self.is_x86 else "int8"

    def widens_cheaply(self, dtype: str) -> bool:
        """Whether a vector of this type becomes fp32 without a call for each element."""
        return dtype != "float16" or not self.is_x86 or "f16c" in self.features

    def is_worth_threads(self, kernel: FusedKernel | None, operations: float) -> bool:
        """A kernel of symbolic size may be given far more than its typical work."""
        growth = _GROWTH if kernel and kernel.symbols else 1
        return operations * growth >= _PARALLEL_INSTRUCTIONS * self.lanes
