"""Turns TVM's bytecode into the instructions of `runtime/entry/program.h`."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from tensorkiln_compiler.packaging.entry.bytecode import (
    Function,
    Instruction,
    Opcode,
    Operand,
    Register,
)
from tensorkiln_compiler.packaging.mapped_weights import LOOK_UP

_BUILTIN = "vm.builtin."
_CLEAR = "vm.builtin.null_value"
_READ, _CHECK = "vm.builtin.tensor_to_shape", "tensorkiln_check"
_ALL = slice(None)
# For each function that the program calls: the operation, and which operands it takes.
_OPERATIONS = {
    "alloc_shape_heap": ("DO_HEAP", slice(1, 2)),
    "alloc_tensor": ("DO_TENSOR", slice(4)),
    "copy": ("DO_COPY", _ALL),
    "make_prim_value": ("DO_SIZE", _ALL),
    "make_shape": ("DO_SHAPE", _ALL),
    "make_tuple": ("DO_TUPLE", _ALL),
    "match_shape": ("DO_MATCH", _ALL),
    "read_if_cond": ("DO_CONDITION", _ALL),
    "reshape": ("DO_RESHAPE", _ALL),
    "shape_of": ("DO_SHAPE_OF", _ALL),
    "tensor_to_shape": ("DO_READ_SHAPE", _ALL),
    "tuple_getitem": ("DO_ITEM", _ALL),
    "tuple_reset_item": ("DO_DROP_ITEM", _ALL),
    "ffi.Shape": ("DO_PACK_SIZES", _ALL),
    "tensorkiln_check": ("DO_CHECK", _ALL),
    "tensorkiln_next_key": ("DO_KEY", _ALL),
}
# The entry checks the inputs itself, and a kernel checks the types of what it gets.
_NEEDLESS = {"check_tensor_info", "check_shape_info", "check_tuple_info"}


@dataclass(frozen=True)
class Weight:
    """One that `MappedWeights` holds already."""

    number: int


@dataclass(frozen=True)
class Messages:
    """A list, at an address that lasts."""

    texts: Sequence[Operand]


Given = Operand | Weight | Messages


class Step(NamedTuple):
    operation: str
    target: Register | None
    operands: list[Given]

    @property
    def words(self) -> int:
        return 3 + len(self.operands)


class Routine(NamedTuple):
    start: int
    registers: int
    steps: list[Step]


@dataclass
class Code:
    routines: list[Routine] = field(default_factory=list)
    # By name, the number of each that is called.
    kernels: dict[str, int] = field(default_factory=dict)

    @property
    def checks_tables(self) -> bool:
        return any(x.operation == "DO_CHECK_TABLE" for each in self.routines for x in each.steps)


def translate(functions: Mapping[str, Function], kernels: Collection[str]) -> Code:
    code, start = Code(), 0
    numbers = {name: n for n, name in enumerate(sorted(functions, key=lambda f: (f != "main", f)))}

    def call(name: str, operands: list[Given]) -> tuple[str, list[Given]]:
        if name in numbers:
            return "DO_FUNCTION", [numbers[name], *operands]
        if name in kernels:
            return "DO_KERNEL", [code.kernels.setdefault(name, len(code.kernels)), *operands]
        if name == _CLEAR:
            return "DO_COPY", [None]
        if name.removeprefix(_BUILTIN) not in _OPERATIONS:
            raise ValueError(f"The C entry has no operation for {name}.")
        operation, taken = _OPERATIONS[name.removeprefix(_BUILTIN)]
        return operation, operands[taken]

    for name in numbers:
        function = functions[name]
        outputs = _output_storages(function) if name == "main" else {}
        steps = _steps(function, start, call, outputs)
        code.routines.append(Routine(start, function.registers, steps))
        start += sum(step.words for step in steps)
    return code


def _steps(
    function: Function,
    start: int,
    call: Callable[[str, list[Given]], tuple[str, list[Given]]],
    outputs: Mapping[Register | None, int],
) -> list[Step]:
    weights = {
        each.target: Weight(each.operands[0])
        for each in function.code
        if each.callee == LOOK_UP and isinstance(each.operands[0], int)
    }

    # A table that is read only to be checked stays on its device, so no GPU is waited for.
    checked = {each.operands[0] for each in function.code if each.callee == _CHECK}
    tables = checked & {each.target for each in function.code if each.callee == _READ}

    def step_of(each: Instruction) -> Step | None:
        operands: list[Given] = [
            weights.get(x, x) if isinstance(x, Register) else x for x in each.operands
        ]
        if each.opcode == Opcode.RETURN:
            return Step("DO_RETURN", None, operands)
        if each.opcode != Opcode.CALL:
            return Step("DO_JUMP_UNLESS" if operands else "DO_JUMP", None, [0, *operands])
        if each.target in weights or each.callee.removeprefix(_BUILTIN) in _NEEDLESS:
            return None
        if each.callee == "vm.builtin.alloc_storage":
            return Step("DO_STORAGE", each.target, [operands[1], outputs.get(each.target, -1)])
        if each.callee == _READ and each.target in tables:
            return Step("DO_COPY", each.target, operands)
        if each.callee == _CHECK and each.operands[0] in tables:
            return Step("DO_CHECK_TABLE", each.target, [operands[0], Messages(each.operands[2:])])
        operation, operands = call(each.callee, operands)
        return Step(operation, each.target, operands)

    steps = list(map(step_of, function.code))
    places = list(accumulate((step.words if step else 0 for step in steps), initial=start))
    for number, (step, each) in enumerate(zip(steps, function.code, strict=True)):
        if step and each.opcode in (Opcode.GOTO, Opcode.IF):
            step.operands[0] = places[number + each.distance]
    return [step for step in steps if step]


def _output_storages(main: Function) -> dict[Register | None, int]:
    """The storages that hold one output and nothing else, with that output's number.

    Such a storage can be the caller's own memory.
    """
    calls = [each for each in main.code if each.opcode == Opcode.CALL and each.callee != _CLEAR]
    definitions = defaultdict(list)
    for each in calls:
        definitions[each.target].append(each)
    tensors = Counter(each.operands[0] for each in calls if each.callee.endswith(".alloc_tensor"))

    def origin(value: Operand, *through: str) -> Instruction | None:
        """A register that both ways of a branch set has none."""
        if not isinstance(value, Register) or len(definitions[value]) != 1:
            return None
        (found,) = definitions[value]
        passed = found.callee.removeprefix(_BUILTIN) in through
        return origin(found.operands[0], *through) if passed else found

    (returned,) = main.code[-1].operands
    whole = origin(returned, "copy")
    results = whole.operands if whole and whole.callee.endswith(".make_tuple") else [returned]
    storages: dict[Register | None, int] = {}
    for number, result in enumerate(results):
        tensor = origin(result, "copy", "reshape")
        if tensor and tensor.callee.endswith(".alloc_tensor") and tensor.operands[1] == 0:
            storage = origin(tensor.operands[0])
            if storage and tensors[storage.target] == 1:
                storages.setdefault(storage.target, number)
    return storages
