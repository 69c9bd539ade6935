"""Which CPUs gain from eight bits, and in which layers."""

from __future__ import annotations

from functools import partial

from tensorkiln.contract.hardware import Target
from tensorkiln.contract.problem import Diagnostic
from tensorkiln.contract.spec import Precision
from tensorkiln.targets.levels import oldest_level
from tensorkiln_compiler.backends.cpu.machine import Machine
from tensorkiln_compiler.backends.eight_bits import EightBits, LayerSize, unavailable

# With fewer, rounding the input takes as long as the product saves.
_LEAST_DEPTH, _LEAST_COLUMNS = 16, 8
# From these on, Winograd's method in fp32 beats pairs of 16-bit integers.
_WINOGRAD_ROWS, _WINOGRAD_CHANNELS = 128, 32


def eight_bits_on(target: Target, precision: Precision) -> EightBits:
    machine = Machine.of(oldest_level(target))
    if precision == "fp8":
        fix = 'Set "precision" to "int8". fp8 needs an NVIDIA GPU of sm_89 or later.'
        raise unavailable(target, precision, "instructions that multiply fp8", fix)
    if not (machine.multiplies_bytes or "avx2" in machine.features):
        needed, example = ("AVX2", "x86-64-v3") if machine.is_x86 else ("dotprod", "graviton2")
        fix = f'Name a CPU that has it, such as {example}, or set "weight_precision" to "int8".'
        raise unavailable(target, precision, f"{needed}, so int8 would not be faster", fix)
    return EightBits(partial(_pays, Machine.of(target)))


def _pays(machine: Machine, layer: LayerSize) -> bool:
    channels = layer.depth // layer.taps
    if layer.groups > 1:
        is_depthwise = channels == layer.columns == 1
        return is_depthwise or (channels % 4 == 0 and layer.columns >= machine.lanes)
    is_large = layer.rows >= _WINOGRAD_ROWS and min(channels, layer.columns) >= _WINOGRAD_CHANNELS
    if layer.window == (3, 3) and layer.keeps_size and is_large and not machine.multiplies_bytes:
        return False
    return layer.depth >= _LEAST_DEPTH and layer.columns >= _LEAST_COLUMNS


def missing_instructions(target: Target, precision: Precision) -> list[Diagnostic]:
    machine = Machine.of(target)
    if precision == "int8" and not machine.multiplies_bytes:
        lack = "no VNNI, so int8 is multiplied in 16 bits, at half the speed or less"
        fix = "If the CPU has VNNI, name it as the target: cascadelake, alderlake or znver4, say."
    elif precision == "bf16" and not machine.multiplies_bfloat16:
        lack = "no bf16 dot product, so bf16 makes the library smaller, but not faster"
        fix = "If the CPU has one, name it as the target: cooperlake, znver4 or graviton3, say."
    else:
        return []
    message = f"{target.name} has {lack}."
    code = "slow_precision"
    return [Diagnostic(code=code, severity="info", stage="import", message=message, fix=fix)]
