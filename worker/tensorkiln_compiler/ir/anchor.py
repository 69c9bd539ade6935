"""Tells which of our operators a fused kernel is built around, and where its operands are."""

from __future__ import annotations

from dataclasses import dataclass

from tvm import s_tir, tirx

from tensorkiln_compiler.ir.kernel import FusedKernel
from tensorkiln_compiler.ir.operator import ANCHOR, ROLE, Operator
from tensorkiln_compiler.ir.tir_code import loads


@dataclass(frozen=True)
class Anchor:
    operator: Operator
    block: s_tir.SBlock
    """The operator's last block. Every later block of the kernel is its epilogue."""
    roles: dict[str, s_tir.SBlock]
    """Those of its earlier blocks that the operator names."""

    @property
    def result(self) -> tirx.Var:
        return self.block.body.buffer

    def operands(self, role: str | None = None) -> list[tirx.Var]:
        """The buffers that a block reads, in order, looking through the padding of an image."""
        block = self.block if role is None else self.roles[role]
        buffers = [load.source for load in loads(block.body.value)]
        buffers = [buffer for buffer in buffers if not buffer.same_as(block.body.buffer)]
        if "padded" in self.roles and role is None:
            buffers[0] = self.operands("padded")[0]
        return buffers

    def parts(self, operand: tirx.Var) -> list[tirx.Var]:
        """The tensors that are `side_by_side` in its first operand, which may be just that one."""
        return self.operands("joined") if "joined" in self.roles else [operand]


def find_anchor(kernel: FusedKernel) -> Anchor | None:
    marked = [block for block in kernel.blocks if ANCHOR in block.annotations]
    if len(marked) != 1:
        return None
    roles = {str(b.annotations[ROLE]): b for b in kernel.blocks if ROLE in b.annotations}
    return Anchor(Operator.from_annotation(str(marked[0].annotations[ANCHOR])), marked[0], roles)
