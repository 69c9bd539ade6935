"""The graph passes, in order. Each row of rules is run to its end before the next."""

from __future__ import annotations

from tensorkiln.contract.hardware import Target
from tensorkiln.contract.spec import Precision
from tensorkiln_compiler.backends.cpu.machine import Machine
from tensorkiln_compiler.backends.cpu.pack_integers import PackIntegers
from tensorkiln_compiler.backends.cpu.pack_weights import PackWeights
from tensorkiln_compiler.backends.cpu.restate_products import expand_batches, unfold_depth
from tensorkiln_compiler.backends.cuda.float_integers import float_integers
from tensorkiln_compiler.backends.cuda.narrow_biases import narrow_biases
from tensorkiln_compiler.backends.cuda.split_reductions import split_reductions
from tensorkiln_compiler.passes.fold_scales import fold_scales
from tensorkiln_compiler.passes.fold_weights import fold_weights
from tensorkiln_compiler.passes.fuse_attention import fuse_attention
from tensorkiln_compiler.passes.lower_precision import lower_precision
from tensorkiln_compiler.passes.program import Program
from tensorkiln_compiler.passes.select_operators import SelectOperators
from tensorkiln_compiler.passes.simplify_views import (
    drop_neutral_operands,
    reshape_unit_permutes,
    simplify_views,
    skip_broadcasts,
)
from tensorkiln_compiler.passes.sink_layouts import sink_permute, sink_reshape
from tensorkiln_compiler.passes.use_channels_last import use_channels_last
from tensorkiln_compiler.schedules.choice import has_attention_kernel

_HALF = {"fp16": "float16", "bf16": "bfloat16"}
_TIDY = (
    simplify_views,
    fold_weights,
    drop_neutral_operands,
    skip_broadcasts,
    sink_permute,
    sink_reshape,
)


def normalize(program: Program) -> None:
    """Gives the many ways to export one computation a single form."""
    program.rewrite(use_channels_last, *_TIDY)
    program.rewrite(fold_scales)


def optimize(program: Program, target: Target, precision: Precision) -> None:
    """Chooses types, operators and layouts for the target."""
    if precision in _HALF:
        program.rewrite(lower_precision(_HALF[precision]), simplify_views)
    program.rewrite(fuse_attention(lambda *head: has_attention_kernel(target, *head)), *_TIDY)
    if target.kind == "llvm":
        integers = PackIntegers(Machine.of(target))
        program.rewrite(integers, unfold_depth, use_channels_last, *_TIDY)
    if target.kind == "cuda":
        program.rewrite(float_integers, use_channels_last, *_TIDY)
    program.rewrite(reshape_unit_permutes, simplify_views, sink_reshape)
    if target.kind == "llvm":
        program.rewrite(expand_batches, simplify_views)
    is_cuda = target.kind == "cuda"
    selection = SelectOperators(transposed=is_cuda, tf32=is_cuda and precision == "tf32")
    program.rewrite(selection, simplify_views)
    if is_cuda:
        program.rewrite(narrow_biases)
        program.rewrite(split_reductions)
    if target.kind == "llvm":
        program.rewrite(PackWeights(Machine.of(target)))
