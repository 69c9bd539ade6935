"""The tree ensembles of ai.onnx.ml: random forests and boosted trees."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import tirx

from tensorkiln_compiler.frontends.graph import team_kernel
from tensorkiln_compiler.frontends.graph.constraints import require
from tensorkiln_compiler.frontends.graph.elementwise import is_infinite, where
from tensorkiln_compiler.frontends.graph.indexing import take
from tensorkiln_compiler.frontends.graph.movement import flatten, narrow
from tensorkiln_compiler.frontends.graph.reductions import reduce
from tensorkiln_compiler.frontends.graph.team_kernel import Array, TeamKernel
from tensorkiln_compiler.frontends.graph.value import Invalid, Value, constant
from tensorkiln_compiler.frontends.onnx.scores import (
    TRANSFORMS,
    best_label,
    for_two_classes,
    labelled,
    rows_of,
    transformed,
)
from tensorkiln_compiler.frontends.onnx.table import choice, converts
from tensorkiln_compiler.ir.host_calls import NUMBER

# A node's rule, as the outcomes of its comparison that take its first branch.
_BELOW, _EQUAL, _ABOVE, _MISSING = 1, 2, 4, 8
_RULES = {
    "BRANCH_LEQ": _BELOW | _EQUAL,
    "BRANCH_LT": _BELOW,
    "BRANCH_GTE": _ABOVE | _EQUAL,
    "BRANCH_GT": _ABOVE,
    "BRANCH_EQ": _EQUAL,
    "BRANCH_NEQ": _BELOW | _ABOVE | _MISSING,
}
_MEMBER = len(_RULES)
_AGGREGATES = {"AVERAGE": "mean", "SUM": "sum", "MIN": "min", "MAX": "max"}
_NODES = (
    "nodes_falsenodeids", "nodes_featureids", "nodes_hitrates", "nodes_missing_value_tracks_true",
    "nodes_modes", "nodes_truenodeids",
)  # fmt: skip
_NUMBERED_NODES = (
    *_NODES, "nodes_nodeids", "nodes_treeids", "nodes_values", "nodes_values_as_tensor",
    "nodes_hitrates_as_tensor", "base_values", "base_values_as_tensor",
)  # fmt: skip
_VOTES = ("ids", "nodeids", "treeids", "weights", "weights_as_tensor")


@dataclass
class _Forest:
    """A link to a node is its number, and a link to leaf `n` is `~n`."""

    roots: np.ndarray
    features: np.ndarray
    rules: np.ndarray
    thresholds: np.ndarray
    # The first branch of each node, and the second.
    links: np.ndarray
    # Each vote's leaf, target and weight.
    votes: tuple[np.ndarray, np.ndarray, np.ndarray]
    leaves: int

    def check(self, targets: int) -> None:
        """So that every walk ends, within the tables."""
        links, (leaves, ids, _) = np.concatenate([self.roots, self.links.ravel()]), self.votes
        if not len(self.roots) or not ((-self.leaves <= links) & (links < len(self.links))).all():
            raise Invalid("a tree leads to a node that it does not have")
        if (self.features < 0).any() or not ((ids >= 0) & (ids < targets) & (leaves >= 0)).all():
            raise Invalid("a tree names a feature, a leaf or a target that does not exist")
        reached = self.roots
        for _ in range(len(self.links) + 1):
            reached = self.links[np.unique(reached[reached >= 0])].ravel()
            if not reached.size:
                return
        raise Invalid("a tree has a cycle")

    def leaves_reached(self, x: Value) -> Value:
        """For each row and each tree."""
        needed = int(self.features.max(initial=-1)) + 1
        require(needed, x.shape[1], f"reads {NUMBER} features of {NUMBER}", needed, x.shape[1])
        nodes = np.column_stack([self.features, self.rules, self.links])
        # A node to spare, since a table must not be empty.
        tables = np.pad(nodes, [(0, 1), (0, 0)]).astype("int32"), self.roots.astype("int32")
        thresholds = constant(np.pad(self.thresholds, (0, 1)), x.dtype)
        outputs = [([x.shape[0], len(self.roots)], "int32")]
        return team_kernel.run(
            "walk_trees", _walk, [x, thresholds, *map(constant, tables)], outputs
        )[0]

    def scores(self, x: Value, targets: int, aggregate: str) -> Value:
        self.check(targets)
        leaves, ids, weights = self.votes
        empty = {"min": np.inf, "max": -np.inf}.get(aggregate, 0.0)
        table = np.full((self.leaves, targets), empty, x.dtype)
        {"min": np.minimum, "max": np.maximum}.get(aggregate, np.add).at(
            table, (leaves, ids), weights
        )
        total = reduce(
            aggregate, take(constant(table), self.leaves_reached(x), 0, wraps=False), [1]
        )
        return where(is_infinite(total), 0, total) if empty else total


def _walk(
    kernel: TeamKernel, x: Array, thresholds: Array, nodes: Array, roots: Array, out: Array
) -> None:
    """Neighbouring walks are in one tree, which then stays in the cache."""
    rows, trees = out.shape
    with kernel.each(rows * trees) as walk:
        row, tree = walk % rows, walk // rows
        at = kernel.variable(roots[tree])
        with kernel.repeat_while(at[0] >= 0):
            value, threshold = x[row, nodes[at[0], 0]], thresholds[at[0]]
            beyond = tirx.Select(
                value > threshold, _ABOVE, tirx.Select(value == threshold, _EQUAL, _MISSING)
            )
            outcome = tirx.Select(value < threshold, _BELOW, beyond)
            at[0] = nodes[at[0], tirx.Select((nodes[at[0], 1] & outcome) != 0, 2, 3)]
        out[row, tree] = -1 - at[0]


def _numbers(attributes: Mapping[str, Any], name: str) -> np.ndarray:
    given = attributes.get(f"{name}_as_tensor") or attributes.get(name, ())
    return given.array() if isinstance(given, Value) else np.array(given, np.float64)


def _integers(attributes: Mapping[str, Any], *names: str) -> list[np.ndarray]:
    columns = [np.array(attributes.get(name, ()), np.int64) for name in names]
    if len(set(map(len, columns))) > 1:
        raise Invalid(f"its attributes {', '.join(names)} differ in length")
    return columns


def _with_missing(rules: Sequence[int], attributes: Mapping[str, Any]) -> np.ndarray:
    tracks = np.array(attributes.get("nodes_missing_value_tracks_true") or 0, bool)
    return np.array(rules, np.int64) | tracks * _MISSING


def _numbered_forest(attributes: Mapping[str, Any], prefix: str) -> _Forest:
    """The older operators name each node, leaves too, by its tree and a number within that."""
    columns = ("treeids", "nodeids", "featureids", "truenodeids", "falsenodeids")
    trees, ids, features, *branches = _integers(attributes, *(f"nodes_{name}" for name in columns))
    modes = attributes.get("nodes_modes", ())
    rules = _with_missing(
        [choice("nodes_modes", m, _RULES | {"LEAF": 0}) for m in modes], attributes
    )
    is_leaf = np.array(modes) == "LEAF"
    own = np.where(is_leaf, -np.cumsum(is_leaf), np.cumsum(~is_leaf) - 1)
    known = dict(zip(zip(trees.tolist(), ids.tolist(), strict=True), own.tolist(), strict=True))

    def links(trees: np.ndarray, ids: np.ndarray) -> np.ndarray:
        pairs = zip(trees.tolist(), ids.tolist(), strict=True)
        return np.array([known.get(pair, len(own)) for pair in pairs], np.int64)

    *places, targets = _integers(
        attributes, *(f"{prefix}_{n}" for n in ("treeids", "nodeids", "ids"))
    )
    return _Forest(
        own[np.unique(trees, return_index=True)[1]],
        features[~is_leaf],
        rules[~is_leaf],
        _numbers(attributes, "nodes_values")[~is_leaf],
        np.column_stack([links(trees[~is_leaf], each[~is_leaf]) for each in branches]),
        (~links(*places), targets, _numbers(attributes, f"{prefix}_weights")),
        int(is_leaf.sum()),
    )


def _features(x: Value) -> Value:
    return rows_of(x, "float64" if x.dtype == "float64" else "float32")


def _with_base(scores: Value, attributes: Mapping[str, Any]) -> Value:
    base = _numbers(attributes, "base_values")
    return (scores + constant(base, scores.dtype) if base.size else scores).to("float32")


@converts(
    "ai.onnx.ml::TreeEnsembleRegressor",
    passes_on=(*_NUMBERED_NODES, *(f"target_{name}" for name in _VOTES)),
)
def _regressor(
    x: Value,
    *,
    n_targets: int = 1,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **rest: Any,
) -> Value:
    aggregate = choice("aggregate_function", aggregate_function, _AGGREGATES)
    scores = _numbered_forest(rest, "target").scores(_features(x), n_targets, aggregate)
    return transformed(_with_base(scores, rest), post_transform)


@converts(
    "ai.onnx.ml::TreeEnsembleClassifier",
    passes_on=(*_NUMBERED_NODES, *(f"class_{name}" for name in _VOTES)),
)
def _classifier(
    x: Value, *, classlabels_int64s: Sequence[int] = (), post_transform: str = "NONE", **rest: Any
) -> tuple[Value, Value]:
    forest, labels = _numbered_forest(rest, "class"), classlabels_int64s
    scores = _with_base(forest.scores(_features(x), len(labels), "sum"), rest)
    _, ids, weights = forest.votes
    if len(labels) != 2 or ids.any():
        return best_label(labels, scores), transformed(scores, post_transform)
    # Of two classes, converters give only the second one's score, and in the first one's place.
    score, is_probability = narrow(scores, 1, 0, 1), bool((weights >= 0).all())
    label = labelled(labels, flatten(score > (0.5 if is_probability else 0)))
    return label, for_two_classes(score, post_transform, is_probability)


@converts(
    "ai.onnx.ml::TreeEnsemble",
    passes_on=(*_NODES, "nodes_falseleafs", "nodes_trueleafs", "nodes_splits", "membership_values"),
)
def _ensemble(
    x: Value,
    *,
    leaf_targetids: Sequence[int],
    leaf_weights: Value,
    tree_roots: Sequence[int],
    n_targets: int = 1,
    aggregate_function: int = 1,
    post_transform: int = 0,
    **rest: Any,
) -> Value:
    columns = ("featureids", "truenodeids", "falsenodeids", "trueleafs", "falseleafs")
    features, yes, no, yes_leaf, no_leaf = _integers(rest, *(f"nodes_{name}" for name in columns))
    modes, by_number = rest["nodes_modes"].ints(), dict(enumerate([*_RULES.values(), _EQUAL]))
    forest = _Forest(
        np.array(tree_roots, np.int64),
        features,
        _with_missing([choice("nodes_modes", mode, by_number) for mode in modes], rest),
        _numbers(rest, "nodes_splits").astype(np.float64),
        np.column_stack([np.where(yes_leaf, ~yes, yes), np.where(no_leaf, ~no, no)]),
        (np.arange(len(leaf_targetids)), np.array(leaf_targetids), leaf_weights.array()),
        len(leaf_targetids),
    )
    _spell_out_sets(
        forest, np.flatnonzero(np.equal(modes, _MEMBER)), _numbers(rest, "membership_values")
    )
    aggregate = choice(
        "aggregate_function", aggregate_function, dict(enumerate(_AGGREGATES.values()))
    )
    transform = choice("post_transform", post_transform, dict(enumerate(TRANSFORMS)))
    return transformed(forest.scores(_features(x), n_targets, aggregate), transform).to(x.dtype)


def _spell_out_sets(forest: _Forest, nodes: np.ndarray, members: np.ndarray) -> None:
    """Makes each test for membership a chain of tests for equality. NaN ends a set."""
    sets = [each[~np.isnan(each)] for each in np.split(members, np.flatnonzero(np.isnan(members)))]
    if len(sets) < len(nodes) or not all(map(len, sets[: len(nodes)])):
        raise Invalid("a node that tests for membership has no set")
    copied, thresholds, links = [], [], []
    for node, (first, *others) in zip(nodes, sets, strict=False):
        forest.thresholds[node] = first
        for member in others:
            copied.append(node)
            thresholds.append(member)
            links.append(forest.links[node].copy())
            forest.links[node, 1] = len(forest.links) + len(links) - 1
    forest.features = np.concatenate([forest.features, forest.features[copied]])
    forest.rules = np.concatenate([forest.rules, forest.rules[copied]])
    forest.thresholds = np.concatenate([forest.thresholds, thresholds])
    forest.links = np.vstack([forest.links, *links])
