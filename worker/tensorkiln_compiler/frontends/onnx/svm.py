"""The support vector machines of ai.onnx.ml."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations

import numpy as np
from tvm import tirx

from tensorkiln_compiler.frontends.graph import team_kernel
from tensorkiln_compiler.frontends.graph.elementwise import binary, clip, unary, where
from tensorkiln_compiler.frontends.graph.indexing import take
from tensorkiln_compiler.frontends.graph.movement import concat, unsqueeze
from tensorkiln_compiler.frontends.graph.reductions import linear, matmul, reduce
from tensorkiln_compiler.frontends.graph.team_kernel import Array, TeamKernel
from tensorkiln_compiler.frontends.graph.value import Invalid, Value, constant
from tensorkiln_compiler.frontends.onnx.scores import (
    best_label,
    for_two_classes,
    rows_of,
    table_of,
    transformed,
)
from tensorkiln_compiler.frontends.onnx.table import converts, one_of

Ints = Sequence[int]
Floats = Sequence[float]
# When the coupling of probabilities stops, as in LIBSVM, whose results the models were fitted to.
_MOST_ROUNDS, _TOLERANCE = 100, 0.005


def _kernel(x: Value, vectors: np.ndarray, kind: str, parameters: Floats) -> Value:
    gamma, offset, degree = parameters or (0, 0, 0)
    if one_of("kernel_type", kind, "LINEAR", "POLY", "RBF", "SIGMOID") == "RBF":
        gaps = unsqueeze(x, 1) - constant(vectors)
        return unary("exp", reduce("sum", gaps * gaps, [2]) * -gamma)
    product = linear(x, constant(vectors))
    if kind == "LINEAR":
        return product
    inner = product * gamma + offset
    return binary("power", inner, degree) if kind == "POLY" else unary("tanh", inner)


@converts("ai.onnx.ml::SVMRegressor")
def _regressor(
    x: Value,
    *,
    coefficients: Floats,
    rho: Floats,
    kernel_params: Floats = (),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    support_vectors: Floats = (),
) -> Value:
    x = rows_of(x)
    if n_supports:
        vectors = table_of(support_vectors, n_supports, "support vectors")
        x = _kernel(x, vectors, kernel_type, kernel_params)
    scores = linear(x, constant(table_of(coefficients, 1, "coefficients"))) + rho[0]
    return where(scores > 0, 1, -1, "float32") if one_class else transformed(scores, post_transform)


@converts("ai.onnx.ml::SVMClassifier")
def _classifier(
    x: Value,
    *,
    coefficients: Floats,
    rho: Floats,
    classlabels_ints: Ints = (),
    kernel_params: Floats = (),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Floats = (),
    prob_b: Floats = (),
    support_vectors: Floats = (),
    vectors_per_class: Ints = (),
) -> tuple[Value, Value]:
    x, labels, classes = rows_of(x), classlabels_ints, len(classlabels_ints)
    if not sum(vectors_per_class):
        scores = linear(x, constant(table_of(coefficients, classes, "coefficients"))) + rho[0]
        return best_label(labels, scores), transformed(scores, post_transform)
    if len(vectors_per_class) != classes or len(rho) != classes * (classes - 1) // 2:
        raise Invalid(f"its `vectors_per_class` or `rho` do not suit {classes} classes")
    # There is one machine for each pair of classes, which votes for one of the two.
    first, second = np.array(list(combinations(range(classes), 2))).T
    owners = np.repeat(np.arange(classes), vectors_per_class)
    table = table_of(coefficients, classes - 1, "coefficients")
    weights = np.where(owners == first[:, None], table[second - 1], 0)
    weights += np.where(owners == second[:, None], table[first], 0)
    vectors = table_of(support_vectors, len(owners), "support vectors")
    similar = _kernel(x, vectors, kernel_type, kernel_params)
    scores = linear(similar, constant(weights), constant(rho, "float32"))
    ballots = constant(np.eye(classes, dtype="float32")[np.concatenate([first, second])])
    wins = scores > 0
    label = best_label(labels, matmul(concat([wins, ~wins], 1).to("float32"), ballots))
    if prob_a:
        odds = scores * constant(prob_a, "float32") + constant(prob_b, "float32")
        scores = _coupled(clip(unary("sigmoid", -odds), 1e-7, 1 - 1e-7), first, second)
    elif classes == 2:
        return label, for_two_classes(scores, post_transform, post_transform != "NONE")
    return label, transformed(scores, post_transform)


def _coupled(pairwise: Value, first: np.ndarray, second: np.ndarray) -> Value:
    """Each class's probability from those of the pairs, by the second method of Wu, Lin and Weng:
    the p that sums to 1 and makes p Q p least."""
    classes, pairs = int(second.max()) + 1, len(first)
    places = np.full((classes, classes), 2 * pairs)
    places[first, second], places[second, first] = np.arange(pairs), np.arange(pairs) + pairs
    both = concat([pairwise, 1 - pairwise, take(pairwise, constant([0]), 1) * 0], 1)
    beats, beaten = (take(both, constant(each), 1) for each in (places, places.T))
    diagonal = reduce("sum", beaten * beaten, [2], True)
    matrix = where(constant(np.eye(classes, dtype=bool)), diagonal, -beats * beaten)

    def write(kernel: TeamKernel, q: Array, p: Array, qp: Array) -> None:
        with kernel.each(q.shape[0]) as n:
            with kernel.serial(classes) as i:
                p[n, i] = 1 / classes
            rounds = kernel.variable(0)
            with kernel.repeat_while(rounds[0] < _MOST_ROUNDS):
                total, error = kernel.variable(0, "float32"), kernel.variable(0, "float32")
                with kernel.serial(classes) as i:
                    qp[n, i] = 0
                    with kernel.serial(classes) as j:
                        qp[n, i] = qp[n, i] + q[n, i, j] * p[n, j]
                    total[0] = total[0] + p[n, i] * qp[n, i]
                with kernel.serial(classes) as i:
                    error[0] = tirx.max(error[0], tirx.abs(qp[n, i] - total[0]))
                goes_on = error[0] >= _TOLERANCE / classes
                rounds[0] = tirx.Select(goes_on, rounds[0] + 1, team_kernel.index(_MOST_ROUNDS))
                with kernel.when(goes_on), kernel.serial(classes) as i:
                    step = kernel.variable((total[0] - qp[n, i]) / q[n, i, i], "float32")[0]
                    p[n, i] = p[n, i] + step
                    moved = total[0] + step * (step * q[n, i, i] + 2 * qp[n, i])
                    total[0] = moved / (1 + step) / (1 + step)
                    with kernel.serial(classes) as j:
                        qp[n, j] = (qp[n, j] + step * q[n, i, j]) / (1 + step)
                        p[n, j] = p[n, j] / (1 + step)

    return team_kernel.run("couple", write, [matrix], [(matrix.shape[:2], "float32")] * 2)[0]
