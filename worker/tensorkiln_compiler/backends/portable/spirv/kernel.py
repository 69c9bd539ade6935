"""A device function of TIR, as a compute shader.

As TVM's own runtime expects, buffers are bound in order, and each number is pushed in eight bytes.
"""

from __future__ import annotations

import math
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tensorkiln_compiler.backends.portable.spirv import memory
from tensorkiln_compiler.backends.portable.spirv.bounds import MOST_ELEMENTS
from tensorkiln_compiler.backends.portable.spirv.builder import Builder, Decoration, Storage
from tensorkiln_compiler.backends.portable.spirv.expressions import Expressions
from tensorkiln_compiler.backends.portable.spirv.memory import Words
from tensorkiln_compiler.backends.portable.spirv.pairs import Cell
from tensorkiln_compiler.backends.portable.spirv.scalars import Scalar

# What every device allows.
_MOST_NUMBERS = 16
_BUILT_INS = {"blocks": 24, "blockIdx": 26, "threadIdx": 27}
_WORKGROUP_SCOPE = 2
# Acquires and releases both shared memory and buffers, through which a team's threads also talk.
_BARRIER_SEMANTICS = 0x8 | 0x40 | 0x100


def to_spirv(func: tirx.PrimFunc, most_shared_bytes: int) -> bytes:
    kernel = _Kernel(func)
    kernel.statement(func.body)
    if kernel.shared_bytes > most_shared_bytes:
        raise ValueError(f"it needs {kernel.shared_bytes} bytes of shared memory")
    return kernel.builder.finish(str(func.attrs["global_symbol"]), kernel.threads)


def is_pointer(parameter: tirx.Var) -> bool:
    return isinstance(parameter.ty, tvm.ir.PointerType)


class _Kernel:
    def __init__(self, func: tirx.PrimFunc) -> None:
        self.builder, self.threads, self.shared_bytes = Builder(), _threads_of(func), 0
        self._block_size = math.prod(self.threads)
        self._value = Expressions(self.builder)
        self._built_ins: dict[str, int] = {}
        self._folds_grid = "blockIdx.z" not in map(str, func.attrs["tirx.kernel_launch_params"])
        self._bind_buffers(func)
        self._take_numbers([each for each in func.params if not is_pointer(each)])

    def _bind_buffers(self, func: tirx.PrimFunc) -> None:
        owners, read, written = {}, set(), set()
        callbacks = [
            (tirx.DeclBuffer, lambda each: owners.update({each.buffer: _owner(each)})),
            (tvm.ir.TensorLoad, lambda load: read.add(load.source)),
            (tirx.BufferStore, lambda store: written.add(store.buffer)),
        ]
        tvm_ffi.structural_walk(func.body, callbacks)
        read, written = ({owners.get(each) for each in used} for used in (read, written))
        for number, pointer in enumerate(filter(is_pointer, func.params)):
            variable = self.builder.variable(self.builder.words_block(None), Storage.BUFFER)
            self.builder.decorate(variable, Decoration.DESCRIPTOR_SET, 0)
            self.builder.decorate(variable, Decoration.BINDING, number)
            if pointer not in written:
                self.builder.decorate(variable, Decoration.NON_WRITABLE)
            elif pointer in read:
                self.builder.decorate(variable, Decoration.COHERENT)
            words = Words(self.builder, variable, Storage.BUFFER, pointer not in written)
            self._value.buffers[pointer] = words

    def _take_numbers(self, numbers: list[tirx.Var]) -> None:
        if len(numbers) > _MOST_NUMBERS:
            raise ValueError(f"it takes {len(numbers)} sizes, and Vulkan allows {_MOST_NUMBERS}")
        if not numbers:
            return
        block = self.builder.words_block(2 * len(numbers))
        variable = self.builder.variable(block, Storage.PUSH_CONSTANT)
        pushed = Words(self.builder, variable, Storage.PUSH_CONSTANT)
        for place, number in enumerate(numbers):
            words: Any = [
                pushed.load(Scalar.of(self.builder, "uint", 2 * place + part), "uint32")
                for part in range(2)
            ]
            self._value.values[number] = memory.from_words(words, str(number.ty.dtype))

    def statement(self, node: Any) -> None:
        value, builder = self._value, self.builder
        match node:
            case None:
                pass
            case tirx.SeqStmt():
                for each in node.seq:
                    self.statement(each)
            case tirx.BufferStore():
                stored = value(node.value)
                value.buffers[node.buffer].store(value.index(node), str(node.buffer.dtype), stored)
            case tirx.Bind():
                value.name(node.var, node.value)
            case tirx.DeclBuffer():
                self._declare(node)
            case tirx.AllocBuffer():
                self._allocate(node.buffer)
            case tirx.IfThenElse():
                branches = node.then_case, node.else_case
                builder.branch(
                    value(node.condition).id,
                    lambda: self.statement(branches[0]),
                    lambda: self.statement(branches[1]),
                )
            case tirx.While():
                with builder.loop(lambda: value(node.condition).id):
                    self.statement(node.body)
            case tirx.For():
                self._count(node)
            case tirx.AttrStmt() if node.attr_key == "thread_extent":
                self._bind_thread(node)
            case tirx.AttrStmt():
                self.statement(node.body)
            case tirx.Evaluate() if isinstance(node.value, tirx.IntImm):
                pass
            case tirx.Evaluate() if node.value.op.name.endswith("tvm_storage_sync"):
                words = _WORKGROUP_SCOPE, _WORKGROUP_SCOPE, _BARRIER_SEMANTICS
                builder.do("ControlBarrier", *(builder.constant("uint", each) for each in words))
            case _:
                raise ValueError(f"Vulkan kernels have no statement like {str(node)[:80]}")

    def _declare(self, node: tirx.DeclBuffer) -> None:
        owner = _owner(node)
        self._value.bounds.note_length(node.buffer.shape[0])
        words = self._value.buffers[node.buffer] = self._value.buffers[owner]
        is_view = words.storage != Storage.BUFFER
        if is_view and memory.bits_of(str(owner.dtype)) != memory.bits_of(str(node.buffer.dtype)):
            raise ValueError("a buffer of its own is read at two widths")

    def _allocate(self, buffer: tirx.Var) -> None:
        count = math.prod(map(int, buffer.shape)) * -(-memory.bits_of(str(buffer.dtype)) // 32)
        is_shared = buffer.scope().startswith("shared")
        self.shared_bytes += 4 * count * is_shared
        storage = Storage.WORKGROUP if is_shared else Storage.FUNCTION
        self._value.buffers[buffer] = Words.allocate(self.builder, storage, count)

    def _count(self, loop: tirx.For) -> None:
        """In 32 bits, which hold any count of a buffer's elements."""
        start, extent, step = (
            self._value(each).to("int") if each is not None else Scalar.of(self.builder, "int", 1)
            for each in (loop.min, loop.extent, loop.step)
        )
        counter, end, bounds = Cell(start), start + extent, self._value.bounds
        bounds.known[loop.loop_var] = min(
            bounds(loop.min + loop.extent) + bounds(loop.min), 2**31 - 1
        )
        with self.builder.loop(lambda: (counter.get() < end).id):
            self._value.values[loop.loop_var] = memory.cast(
                counter.get(), str(loop.loop_var.ty.dtype)
            )
            self.statement(loop.body)
            counter.set(counter.get() + step)

    def _bind_thread(self, node: tirx.AttrStmt) -> None:
        tag, variable = str(node.node.thread_tag), node.node.var
        name, axis = tag[:-2], "xyz".index(tag[-1])
        place = self._built_in(name, axis)
        most = MOST_ELEMENTS // self._block_size if name == "blockIdx" else MOST_ELEMENTS
        self._value.bounds.known[variable] = min(self._value.bounds(node.value), most)
        if tag != "blockIdx.x" or not self._folds_grid:
            self._value.values[variable] = memory.cast(place, str(variable.ty.dtype))
            self.statement(node.body)
            return
        # Some devices have only 65,535 blocks along x, so a longer grid goes on along z.
        place += self._built_in(name, 2) * self._built_in("blocks", 0)
        self._value.values[variable] = memory.cast(place, str(variable.ty.dtype))
        exists = place < self._value(node.value).to("uint")
        self.builder.branch(exists.id, lambda: self.statement(node.body), lambda: None)

    def _built_in(self, name: str, axis: int) -> Scalar:
        builder = self.builder
        vector = builder.type("TypeVector", builder.type("uint"), 3)
        if name not in self._built_ins:
            self._built_ins[name] = builder.variable(vector, Storage.INPUT)
            builder.decorate(self._built_ins[name], Decoration.BUILT_IN, _BUILT_INS[name])
        whole = builder.get("Load", vector, self._built_ins[name])
        return Scalar(
            builder, builder.get("CompositeExtract", builder.type("uint"), whole, axis), "uint"
        )


def _threads_of(func: tirx.PrimFunc) -> list[int]:
    attributes: list[tirx.AttrStmt] = []
    tvm_ffi.structural_walk(func.body, (tirx.AttrStmt, attributes.append))
    sizes = {str(x.node.thread_tag): x.value for x in attributes if x.attr_key == "thread_extent"}
    return [int(sizes.get(f"threadIdx.{axis}", 1)) for axis in "xyz"]


def _owner(declaration: tirx.DeclBuffer) -> Any:
    """The parameter, or the allocated buffer, that a declaration is a view of."""
    data = declaration.data
    return data if isinstance(data, tirx.Var) else data.args[0]
