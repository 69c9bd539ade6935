"""Turns writes into slices, such as `mask[a:b] = 1`, into operators that give a new tensor.

PyTorch can do that for any write, but traces the model again. With symbolic sizes that takes it
minutes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

_aten = torch.ops.aten
# For each kind of view, the operator that puts one back. It takes the same settings.
_PUT_BACK = {
    _aten.slice.Tensor: _aten.slice_scatter.default,
    _aten.select.int: _aten.select_scatter.default,
}
_OUT_OF_PLACE = {
    _aten.fill_.Tensor: _aten.fill.Tensor,
    _aten.fill_.Scalar: _aten.fill.Scalar,
    _aten.copy_.default: _aten.copy.default,
}


def rewrite_slice_writes(graph: fx.Graph, shares: Callable[[fx.Node], bool]) -> None:
    """Of each tensor that the graph makes, and that has no other aliases until the last write.

    `shares` says whether a node's result may have the memory of an operand or of an input.
    """
    writes = [node for node in graph.nodes if node.target in _OUT_OF_PLACE]
    for base in dict.fromkeys(map(_base_of, writes)):
        aliases, nodes = _aliases(base), list(graph.nodes)
        last = max(i for i, node in enumerate(nodes) if node in aliases and node in writes)
        readers = {user for node in aliases for user in node.users} - aliases
        early = [node for node in nodes[:last] if node in readers and not _only_copies(node)]
        if not any(map(shares, [base, *early])):
            _Rewriter(graph, base, aliases).run(readers)


def _only_copies(reader: fx.Node) -> bool:
    """It reads this tensor, and writes to another."""
    return reader.target in _OUT_OF_PLACE


def _is_link(node: fx.Node) -> bool:
    return node.target in _PUT_BACK or node.target in _OUT_OF_PLACE


def _base_of(node: Any) -> fx.Node:
    return _base_of(node.args[0]) if _is_link(node) else node


def _aliases(node: fx.Node) -> set[fx.Node]:
    links = (user for user in node.users if _is_link(user) and user.args[0] is node)
    return {node}.union(*map(_aliases, links))


class _Rewriter:
    def __init__(self, graph: fx.Graph, base: fx.Node, aliases: set[fx.Node]) -> None:
        self._graph, self._base, self._aliases = graph, base, aliases
        self._latest = base

    def run(self, readers: set[fx.Node]) -> None:
        nodes = list(self._graph.nodes)
        for node in nodes:
            with self._graph.inserting_before(node):
                if node in readers:
                    node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), self._read)
                elif node in self._aliases and node.target in _OUT_OF_PLACE:
                    operands = fx.map_arg(node.args, self._read)
                    self._write(node, self._add(node, _OUT_OF_PLACE[node.target], *operands))
        for node in reversed(nodes):
            if node in self._aliases and node is not self._base:
                self._graph.erase_node(node)

    def _add(self, like: fx.Node, target: Any, *operands: Any, **settings: Any) -> fx.Node:
        node = self._graph.create_node("call_function", target, operands, settings, like.name)
        node.meta["val"] = like.meta["val"]
        return node

    def _read(self, node: Any) -> fx.Node:
        """What the node holds now."""
        if node is self._base:
            return self._latest
        if node not in self._aliases:
            return node
        whole = self._read(node.args[0])
        if node.target in _OUT_OF_PLACE:
            return whole
        return self._add(node, node.target, whole, *node.args[1:], **node.kwargs)

    def _write(self, node: Any, value: fx.Node) -> None:
        if node is self._base:
            self._latest = value
            return
        whole, *settings = node.args
        if node.target in _PUT_BACK:
            put_back = _PUT_BACK[node.target]
            value = self._add(whole, put_back, self._read(whole), value, *settings, **node.kwargs)
        self._write(whole, value)
