"""Brings an exported program down to the operators that have converters."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch.export import ExportedProgram
from torch.export._remove_effect_tokens_pass import _remove_effect_tokens
from torch.export.graph_signature import InputKind

from tensorkiln.contract.problem import KilnError
from tensorkiln_compiler.frontends.conversion import Obstacle
from tensorkiln_compiler.frontends.pytorch import quantized
from tensorkiln_compiler.frontends.pytorch.assertions import runs_for_effect
from tensorkiln_compiler.frontends.pytorch.autocast import write_casts
from tensorkiln_compiler.frontends.pytorch.document import STAND_INS, VMAP_CALLS
from tensorkiln_compiler.frontends.pytorch.interpreter import (
    HIGHER_ORDER,
    ON_NUMBERS,
    is_supported,
    needed_nodes,
    operator_name,
)
from tensorkiln_compiler.frontends.pytorch.slice_writes import rewrite_slice_writes
from tensorkiln_compiler.frontends.pytorch.table import converter_for

_REWRITE = "Rewrite it with other operators, move it out of the model, or export the model as ONNX."
_CUSTOM = (
    "Operators of other libraries cannot be loaded here. Export the model as ONNX, or call "
    "run_decompositions() with a decomposition for it before saving."
)
_TOUCH_THE_HOST = ("from_file", "save", "_print", "print", "warn")
# They give their input back unchanged in some cases, though their schemas do not say so.
_MAY_ALIAS = ("dropout", "type_as", "_unsafe_view", "einsum", "pad", "lift_fresh")


def foreign_operators(nodes: list[tuple[str, str]]) -> list[Obstacle]:
    """Judges by name alone, since PyTorch cannot even load a graph with an unknown operator."""
    obstacles = []
    for target, node in nodes:
        *path, last = target.split(".")
        name = target.removeprefix("torch.ops.")
        if path[:2] != ["torch", "ops"]:
            known = last in ("getitem", *ON_NUMBERS) or target in VMAP_CALLS
        elif path[2:] == ["higher_order"]:
            known = last in (*HIGHER_ORDER, "wrap_with_autocast", "with_effects")
        elif target in STAND_INS:
            known = True
        elif name.startswith(quantized.NAMESPACE):
            known = quantized.is_available(name)
        else:
            known = (
                len(path) == 4 and path[2] in ("aten", "prims") and path[3] not in _TOUCH_THE_HOST
            )
            known = known and hasattr(getattr(getattr(torch.ops, path[2]), path[3], None), last)
        if not known:
            fix = _REWRITE if name.startswith(("aten.", "higher_order.")) else _CUSTOM
            obstacles.append(Obstacle(name, node, "is not supported", fix))
    return obstacles


def _graphs(program: ExportedProgram) -> Iterator[fx.Graph]:
    return (
        module.graph
        for module in program.graph_module.modules()
        if isinstance(module, fx.GraphModule)
    )


def _unsupported(program: ExportedProgram) -> list[fx.Node]:
    return [
        node for graph in _graphs(program) for node in needed_nodes(graph) if not is_supported(node)
    ]


def _writes(node: fx.Node) -> bool:
    is_operator = isinstance(node.target, torch._ops.OpOverload)
    return is_operator and node.target._schema.is_mutable


def _is_private(node: Any) -> bool:
    """Whether the node's tensor is new and has one reader, who may then overwrite it unseen."""
    if not isinstance(node, fx.Node) or not isinstance(node.target, torch._ops.OpOverload):
        return False
    readers = [
        user
        for user in node.users
        if not any(word in str(user.target) for word in ("sym_size", "_assert"))
    ]
    if len(readers) != 1:
        return False
    return _is_private(node.args[0]) if _writes(node) else not _shares_memory(node)


def _shares_memory(node: fx.Node) -> bool:
    """Whether its result may be an input of the graph, or an operand's memory."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return True
    aliases = any(result.alias_info for result in node.target._schema.returns)
    return aliases or any(word in str(node.target) for word in _MAY_ALIAS)


def _without_slice_writes(program: ExportedProgram) -> ExportedProgram:
    """A copy, so that verification still runs the original's writes."""
    result, graph = copy.copy(program), copy.deepcopy(program.graph)
    rewrite_slice_writes(graph, _shares_memory)
    result._graph_module = fx.GraphModule(program.graph_module, graph)
    return result


def _has_visible_writes(program: ExportedProgram) -> bool:
    return any(
        _writes(node)
        and "detach_" not in str(node.target)
        and not (node.args and _is_private(node.args[0]))
        for graph in _graphs(program)
        for node in graph.nodes
    )


def _make_buffers_of_written_constants(program: ExportedProgram) -> None:
    """Export takes a buffer for a constant where the model reaches it by another way, as through
    a cache of transformers. It would then refuse to rewrite the writes."""
    written = {node.args[0].name for node in program.graph.nodes if _writes_tensor(node)}
    for spec in program.graph_signature.input_specs:
        if spec.kind == InputKind.CONSTANT_TENSOR and spec.arg.name in written:
            spec.kind, spec.persistent = InputKind.BUFFER, False


def _writes_tensor(node: fx.Node) -> bool:
    is_write = _writes(node) and "detach_" not in str(node.target)
    return is_write and bool(node.args) and isinstance(node.args[0], fx.Node)


def make_explicit(program: ExportedProgram) -> ExportedProgram:
    """The same program with no autocast regions and no effect tokens, so that it runs anywhere."""
    write_casts(program.graph_module)
    _make_buffers_of_written_constants(program)
    return _without_tokens(program)


def _without_tokens(program: ExportedProgram) -> ExportedProgram:
    """They only keep operators with effects in order, and nothing here reorders those."""
    return _remove_effect_tokens(program) if program.graph_signature.input_tokens else program


def lower(program: ExportedProgram) -> tuple[ExportedProgram, list[Obstacle]]:
    """Decomposing traces the whole model again, which takes seconds; most models are spared it."""
    direct = _without_slice_writes(program) if _has_visible_writes(program) else program
    if not _unsupported(direct) and not _has_visible_writes(direct):
        return direct, []
    table = {
        operator: rule
        for operator, rule in torch.export.default_decompositions().items()
        if converter_for(str(operator)) is None
    }
    try:
        lowered = _without_tokens(program.run_decompositions(table))
        # PyTorch has rules for many more operators than it applies by default.
        for _ in range(3):
            more = {
                n.target: decomposition_table[n.target]
                for n in _unsupported(lowered)
                if n.target in decomposition_table
            }
            if not more.keys() - table.keys():
                break
            table |= more
            lowered = _without_tokens(lowered.run_decompositions(table))
    except Exception as error:
        if left := _unsupported(program):
            reason = f"could not be decomposed by PyTorch ({_first_line(error)})"
            return program, [
                Obstacle(operator_name(n.target), n.name, reason, _REWRITE) for n in left
            ]
        raise KilnError(
            "import_failed",
            f"PyTorch could not rewrite the model's in-place operations: {_first_line(error)}",
            "Write them out of place, or export the model as ONNX.",
        ) from error
    left = _unsupported(lowered)
    # Those that raise errors for another operator, as in torch.linalg, would only distract from it.
    left = [n for n in left if not runs_for_effect(n)] or left
    return lowered, [
        Obstacle(operator_name(n.target), n.name, "is not supported", _REWRITE) for n in left
    ]


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


def hopeless_operators(nodes: list[tuple[str, str]]) -> list[Obstacle]:
    """The ATen operators with neither a converter nor a decomposition, for a graph that cannot
    be loaded to find out exactly."""
    foreign = {obstacle.node for obstacle in foreign_operators(nodes)}
    obstacles = []
    for target, node in nodes:
        if node in foreign or not target.startswith("torch.ops.aten.") or "_." in target:
            continue
        operator = attrgetter(target.removeprefix("torch.ops."))(torch.ops)
        decomposes = operator in decomposition_table or operator._can_decompose()
        if operator._schema.returns and not decomposes and not converter_for(str(operator)):
            obstacles.append(Obstacle(str(operator), node, "is not supported", _REWRITE))
    return obstacles
