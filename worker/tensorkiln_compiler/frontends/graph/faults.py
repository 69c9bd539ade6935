"""Conditions on the data, such as that indices lie within their table.

The kernels that rely on one stay safe without it, so its check can come late: one kernel makes all
that are due, just before the host next acts on what the device computed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tvm import relax, tirx

from tensorkiln_compiler.frontends.graph import dims, team_kernel
from tensorkiln_compiler.frontends.graph.builder import current, shape_expr
from tensorkiln_compiler.frontends.graph.calls import emit
from tensorkiln_compiler.frontends.graph.constraints import require
from tensorkiln_compiler.frontends.graph.dims import Dim
from tensorkiln_compiler.frontends.graph.kernels import as_expr
from tensorkiln_compiler.frontends.graph.requirements import about
from tensorkiln_compiler.frontends.graph.spans import span
from tensorkiln_compiler.frontends.graph.team_kernel import Array, TeamKernel
from tensorkiln_compiler.frontends.graph.value import Value
from tensorkiln_compiler.ir import host_calls
from tensorkiln_compiler.ir.host_calls import KERNEL_ROW

# WebGPU binds eight buffers, and one is the table.
_CHECKS_A_KERNEL = 7
_ITEMS_A_TEAM, _ITEMS_A_CPU_TEAM, _MOST_TEAMS = 1024, 32_768, 256

# From an element and the check's limit: whether the element is wrong.
Rule = Callable[[tirx.Expr, tirx.Expr], tirx.Expr]


@dataclass(frozen=True)
class _Check:
    node: str
    values: Value
    is_wrong: Rule
    problem: str
    limit: Dim


class Checks:
    """Those of the current scope that no kernel makes yet."""

    def __init__(self) -> None:
        self.pending: list[_Check] = []

    def tables(self) -> list[tuple[Value, list[str]]]:
        """Emits their kernels. Gives each one's table of findings and its messages."""
        graph, due, self.pending = current(), self.pending, []
        tables, node = [], graph.node
        for start in range(0, len(due), _CHECKS_A_KERNEL):
            group = due[start : start + _CHECKS_A_KERNEL]
            graph.node = group[0].node
            tables.append((_table(group), [about(each.node, each.problem) for each in group]))
        graph.node = node
        return tables

    def settle(self) -> None:
        graph = current()
        for table, messages in self.tables():
            rows = graph.bind(host_calls.read_table(as_expr(table)))
            graph.bind(host_calls.check_table(rows, messages))


def check(values: Value, is_wrong: Rule, problem: str, limit: Dim = 0) -> None:
    """Has a call fail if an element of an integer tensor is wrong.

    `problem` completes "Node 'name' ...". It may hold NUMBER for that element, then for `limit`.
    """
    graph, known = current(), ("checked", values, problem, limit)
    if known not in graph.memo and values.size != 0:
        graph.memo[known] = True
        graph.checks.pending.append(_Check(graph.node, values, is_wrong, problem, limit))


def check_between(values: Value, highest: Dim, problem: str) -> None:
    """Has a call fail unless every element is from 0 to `highest`. `problem` is as for `check`."""
    if not span(values).within(0, highest):
        check(values, lambda value, last: tirx.any(value < 0, value > last), problem, highest)


def forbid(flags: Value, problem: str) -> None:
    """Has a call fail if any of these booleans is true."""
    if not flags.is_constant:
        check(flags.to("int32"), lambda flag, _: flag != 0, problem)
    elif flags.array().any():
        require(1, 0, problem)


def _table(checks: Sequence[_Check]) -> Value:
    flat = [emit(relax.op.reshape, c.values, shape_expr([c.values.size])) for c in checks]
    certain, possible = (int(max(dims.bounds(x.size)[end] for x in flat)) for end in (0, 1))
    # A CPU's threads cost more to wake than the check of a sentence's tokens.
    teams = -(-possible // _ITEMS_A_TEAM) if current().on_gpu else certain // _ITEMS_A_CPU_TEAM or 1
    teams = min(teams, _MOST_TEAMS)
    write = partial(_write, checks, teams)
    return team_kernel.run("check_values", write, flat, [([teams * KERNEL_ROW], "int64")])[0]


def _write(checks: Sequence[_Check], teams: int, kernel: TeamKernel, *arrays: Array) -> None:
    """A row for each team, so that none waits for another to clear it. Threads that race to fill
    it in all have a wrong element of the same check."""
    *inputs, table = arrays
    with kernel.teams(teams) as team:
        with kernel.shared(KERNEL_ROW) as column:
            table[team * KERNEL_ROW + column] = 0
        # Last to first, so that the earliest fault is the one that stays.
        for place in reversed(range(len(checks))):
            values, limit = inputs[place], kernel.size(checks[place].limit)
            share = (values.shape[0] + (teams - 1)) // teams
            first, is_wrong = team * share, checks[place].is_wrong
            count = tirx.min(share, values.shape[0] - first)
            with kernel.shared(kernel.threads) as lane, kernel.when(count > 0):
                # A first look has no branch, so that a CPU takes vectors and a GPU reads ahead.
                found, step = kernel.variable(0), kernel.threads
                turns = ((share if kernel.on_gpu else count) + (step - 1)) // step
                read = partial(_element, kernel, values, first + lane, first + count)
                with kernel.serial(turns) as turn:
                    found[0] = found[0] | is_wrong(read(turn), limit).astype("int64")
                with (
                    kernel.when(found[0] != 0),
                    kernel.serial(turns) as turn,
                    kernel.when(is_wrong(read(turn), limit)),
                ):
                    row: list[Any] = [place + 1, read(turn), limit]
                    for column, entry in enumerate(row):
                        table[team * KERNEL_ROW + column] = entry


def _element(
    kernel: TeamKernel, values: Array, start: tirx.Expr, end: tirx.Expr, turn: tirx.Expr
) -> tirx.Expr:
    place = start + turn * kernel.threads
    return values[tirx.min(place, end - 1) if kernel.on_gpu else place].astype("int64")
