"""Writes the functions for Hopper's warpgroup product, whose text lists every accumulator."""

from __future__ import annotations

from tensorkiln_compiler.backends.cuda.printer import STORAGE_TYPES
from tensorkiln_compiler.ir.dtypes import FLOAT8, HALVES, accumulator

_NAMES = {"float16": "f16", "bfloat16": "bf16", FLOAT8: "e4m3", "int8": "s8", "uint8": "u8"}


def wgmma_function(left: str, right: str, columns: int, from_registers: bool = False) -> str:
    """`wgmma<TRANSPOSED>(left, right, sums, a, b, adds)` starts `sums[64 x columns] (+)= a * b`.

    They span 32 bytes of K. Both are the bits of an `Operand`, or `a` is a fragment in registers.
    """
    count, is_float = columns // 2, accumulator(left) == "float32"
    operands = [f'"r"(a[{i}])' for i in range(4)] if from_registers else ['"l"(a)']
    after = count + len(operands)
    first = _registers(count, after) if from_registers else f"%{count}"
    # The signs of the two operands, and whether each lies with its rows along K.
    options = ", 1, 1" * is_float + (", 0" * (not from_registers) + f", %{after + 2}") * (
        left in HALVES
    )
    shape = f"m64n{columns}k{16 if left in HALVES else 32}"
    types = f"{'f32' if is_float else 's32'}.{_NAMES[left]}.{_NAMES[right]}"
    sums = ", ".join(f'"+{"f" if is_float else "r"}"(sums[{i}])' for i in range(count))
    return (
        f"template <bool TRANSPOSED> INLINE void wgmma({STORAGE_TYPES[left]}, "
        f"{STORAGE_TYPES[right]}, {STORAGE_TYPES[accumulator(left)]} (&sums)[{count}], "
        f"{'const unsigned (&a)[4]' if from_registers else 'unsigned long long a'}, "
        f'unsigned long long b, int adds) {{ asm volatile("{{.reg .pred adds; '
        f"setp.ne.b32 adds, %{after + 1}, 0; wgmma.mma_async.sync.aligned.{shape}.{types} "
        f'{_registers(0, count)}, {first}, %{after}, adds{options};}}" : {sums} : '
        f'{", ".join(operands)}, "l"(b), "r"(adds), "n"(int(!TRANSPOSED))); }}'
    )


def _registers(first: int, end: int) -> str:
    return "{" + ", ".join(f"%{index}" for index in range(first, end)) + "}"
