"""A Relax module taken apart into graphs, and put together again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm import relax

from tensorkiln_compiler.ir.arrays import as_tensor
from tensorkiln_compiler.ir.graph import Graph, Node, Rule
from tensorkiln_compiler.ir.operator import OPAQUE, STORED
from tensorkiln_compiler.ir.relax_code import map_operands, op_name, operands
from tensorkiln_compiler.ir.replaceable import Formula, Replaceable

_Rebuild = Callable[[], Any]


class Program:
    """Each run of plain bindings in a dataflow block is a graph; control flow stays as it is."""

    def __init__(self, module: tvm.IRModule, weights: Sequence[Replaceable] = ()) -> None:
        """`weights` are the values of the last parameters of `main`."""
        module = relax.transform.ConvertToDataflow(1)(module)
        self.weights: list[Replaceable] = []
        """The same for `to_module`'s result."""
        params = list(module["main"].params)[-len(weights) :] if weights else []
        self._given = dict(zip(params, weights, strict=True))
        self._made: dict[Formula, tuple[relax.Var, Replaceable]] = {}
        self.graphs: list[Graph] = []
        self.origins: dict[str, tuple[str, ...]] = {}
        """The model's nodes behind each variable of `to_module`'s result, by its name."""
        self._builder = relax.BlockBuilder(module)
        self._functions = [
            (name, function, self._read_body(function.body))
            for name, function in module.functions_items()
            if isinstance(function, relax.Function)
        ]

    def keep_precision(self, nodes: frozenset[str]) -> None:
        for graph in self.graphs:
            graph.kept = nodes

    def rewrite(self, *rules: Rule) -> None:
        for graph in self.graphs:
            graph.rewrite(*rules)

    def to_module(self) -> tvm.IRModule:
        self._made = {each.formula: (var, each) for var, each in self._given.items()}
        for name, old, rebuild in self._functions:
            body, params = rebuild(), old.params
            if self._given and name.name_hint == "main":
                used = set(relax.analysis.free_vars(body))
                kept = {var: each for var, each in self._made.values() if var in used}
                params = [*(var for var in params if var not in self._given), *kept]
                self.weights = list(kept.values())
            function = relax.Function(params, body, old.ret_ty, old.is_pure, old.attrs)
            self._builder.update_func(name, self._builder.normalize(function))
        return self._builder.get()

    def _read_body(self, body: relax.SeqExpr) -> _Rebuild:
        blocks = [self._read_block(block) for block in body.blocks]
        return lambda: relax.SeqExpr([block() for block in blocks], body.body)

    def _read_block(self, block: relax.BindingBlock) -> _Rebuild:
        if not isinstance(block, relax.DataflowBlock):
            bindings = [self._read_branches(binding) for binding in block.bindings]
            return lambda: relax.BindingBlock([binding() for binding in bindings])
        # A match_cast defines symbols that later bindings use without naming its variable, so
        # nothing may move across it.
        runs: list[list[relax.Binding]] = [[]]
        for binding in block.bindings:
            if _is_plain(binding):
                runs[-1].append(binding)
            else:
                runs += [[binding], []]
        parts: list[Graph | relax.Binding] = []
        used_later: set[relax.Var] = set()
        for run in reversed([run for run in runs if run]):
            parts.append(self._read_run(run, used_later) if _is_plain(run[0]) else run[0])
            for binding in run:
                used_later.update(relax.analysis.free_vars(binding.value))

        def write(part: Graph | relax.Binding) -> list[relax.Binding]:
            return self._write(part) if isinstance(part, Graph) else [part]

        return lambda: relax.DataflowBlock([b for part in parts[::-1] for b in write(part)])

    def _read_run(self, run: list[relax.Binding], used_later: set[relax.Var]) -> Graph:
        graph = Graph(self._builder, self._given)
        for binding in run:
            graph.read(binding)
        for binding in run:
            if binding.var in used_later or not isinstance(binding.var, relax.DataflowVar):
                graph.keep(binding.var)
        self.graphs.append(graph)
        return graph

    def _read_branches(self, binding: relax.Binding) -> _Rebuild:
        choice = binding.value
        if not isinstance(binding, relax.VarBinding) or not isinstance(choice, relax.If):
            return lambda: binding
        then, otherwise = self._read_body(choice.true_branch), self._read_body(choice.false_branch)
        return lambda: relax.VarBinding(binding.var, relax.If(choice.cond, then(), otherwise()))

    def _write(self, graph: Graph) -> list[relax.Binding]:
        values: dict[Node, Any] = {}
        bindings = []
        for node in graph.nodes():
            if node.op == "input":
                values[node] = node.var
            elif isinstance(node.array, Replaceable):
                new = relax.Var(f"weight_{len(self._made)}", node.var.ty), node.array
                values[node] = self._made.setdefault(node.array.formula, new)[0]
            elif node.array is not None:
                values[node] = relax.const(as_tensor(node.array))
            elif node.op == "output":
                bindings.append(relax.VarBinding(node.var, values[node.inputs[0]]))
            else:
                expression = self._expression(node, [values[source] for source in node.inputs])
                values[node] = relax.DataflowVar(f"v{len(self.origins)}", expression.ty)
                self.origins[values[node].name] = node.origins
                bindings.append(relax.VarBinding(values[node], expression))
        return bindings

    def _expression(self, node: Node, inputs: list[Any]) -> Any:
        if node.operator is None:
            remaining = iter(inputs)
            return self._builder.normalize(map_operands(node.expression, lambda _: next(remaining)))
        call = self._builder.call_te(
            node.operator.compute,
            *inputs,
            primfunc_name_hint=node.op,
            primfunc_attrs={"op_pattern": node.operator.fusion}
            | ({STORED: True} if node.operator.fusion == OPAQUE else {}),
        )
        # The node's own type spells its symbolic shape as its users expect it.
        ty = relax.TensorType(node.var.ty.shape, call.ty_args[0].dtype)
        return self._builder.normalize(relax.Call(call.op, call.args, call.attrs, [ty]))


def _is_plain(binding: relax.Binding) -> bool:
    """Whether `operands` sees all that the binding depends on."""
    if not isinstance(binding, relax.VarBinding) or tvm.ir.is_prim_expr(binding.var):
        return False
    if isinstance(binding.value, relax.Call) and op_name(binding.value) == "other":
        return False
    used = {var for var in relax.analysis.free_vars(binding.value) if not tvm.ir.is_prim_expr(var)}
    return used <= set(operands(binding.value))
