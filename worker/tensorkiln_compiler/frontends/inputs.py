"""The shapes of a model's inputs, and the ranges of their symbols."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from tensorkiln.contract.problem import Diagnostic, KilnError
from tensorkiln.contract.report import TensorInfo
from tensorkiln.contract.spec import UNNAMED, DimRange
from tensorkiln_compiler.frontends.graph import dims
from tensorkiln_compiler.frontends.graph.constraints import Learned
from tensorkiln_compiler.frontends.graph.dims import Dim, Size, Symbol
from tensorkiln_compiler.ir.dtypes import DTYPES, FLOATS
from tensorkiln_compiler.request import Request


@dataclass
class Inputs:
    """The model's inputs, as far as the file, the spec and conversion have pinned them down."""

    tensors: list[TensorInfo]
    ranges: dict[str, DimRange] = field(default_factory=dict)
    strides: dict[str, tuple[int, int]] = field(default_factory=dict)
    derived: dict[str, Dim] = field(default_factory=dict)
    diagnostics: list[Diagnostic] = field(default_factory=list)
    # What the spec wants, which is never cut down: its `dims`, and the symbols that its `shapes`
    # puts where the file has a number.
    asked: dict[str, DimRange] = field(default_factory=dict)
    freed: set[str] = field(default_factory=set)
    # The ranges that the file and its graph allow, whatever the spec wants.
    own: dict[str, DimRange] = field(default_factory=dict)
    # The inputs that a call may leave out. `apply` gives each a first axis, of size 0 or 1.
    optional: list[str] = field(default_factory=list)
    # Whether a size of 1 is broadcast whatever its symbol, as in ONNX. Then `split` has the symbols
    # that were given to first axes so that they may be 1, each with the one that it stands in for.
    broadcasts: bool = False
    split: dict[str, str] = field(default_factory=dict)

    def symbols(self) -> list[str]:
        sizes = (size for tensor in self.tensors for size in tensor.shape or [])
        return list(dict.fromkeys(size for size in sizes if isinstance(size, str)))

    def apply(self, request: Request, resizable: bool) -> None:
        """`resizable`: whether a size that the file fixes may be changed."""
        by_name = {tensor.name: tensor for tensor in self.tensors}
        changes: dict[str, int | str] = {}
        freed: set[str] = set()
        shapes: dict[str, list[int | str]] = {}
        for name, wanted in request.spec.shapes.items():
            if name not in by_name:
                raise _unknown("shapes", "input", name, list(by_name))
            own = by_name[name].shape
            if own is not None and len(own) != len(wanted):
                raise bad_shape(f"Input {name!r} has rank {len(own)} ({own}), not {wanted}.")
            shapes[name] = wanted = [
                f"{name}_{axis}" if size in UNNAMED else size for axis, size in enumerate(wanted)
            ]
            for old, new in zip(own or [], wanted, strict=False):
                if isinstance(old, str):
                    self._check_change(name, old, new, changes.setdefault(old, new))
                elif old != new and not resizable:
                    raise bad_shape(
                        f"Input {name!r} was exported as {own}, so it cannot be {wanted}.",
                        "Export again at that shape, or with `dynamic_shapes` for the dimension.",
                    )
                elif isinstance(new, str):
                    freed.add(new)
        self._rename(changes)
        self.freed = freed
        for name, wanted in shapes.items():
            by_name[name].shape = list(wanted)
        for tensor in self.tensors:
            _check_input(tensor)
        self.own = dict(self.ranges)
        for name, asked in request.spec.dims.items():
            if name not in self.symbols():
                raise _unknown("dims", "symbolic dimension", name, self.symbols())
            self.asked[name] = asked
            self._hold(name, "the model was exported for")
            self._narrow(name, asked)
        for tensor in self.tensors:
            if tensor.name in self.optional:
                tensor.shape = [f"{tensor.name}_given", *(tensor.shape or [])]
                self.ranges[f"{tensor.name}_given"] = DimRange(min=0, typical=1, max=1)
            elif self._is_minor(tensor) and tensor.name not in shapes:
                self._split_first_axis(tensor)

    def fix(self, sizes: Mapping[str, int]) -> None:
        """Gives these symbols one size each."""
        self.rejoin(list(self.split))
        for name, size in sizes.items():
            for tensor in self._users(name)[:1]:
                self._check_change(tensor.name, name, size, size)
        self._rename(dict(sizes))

    def bound(self, name: str, typical: int, most: int) -> None:
        """Sets a symbol's largest size, and its typical one unless the spec has."""
        known = self.ranges.get(name, DimRange())
        if known.min and known.min > 1:
            detail = f"{name} is at least {known.min}, but a step may have one token."
            raise bad_shape(detail, "Export the model, and set `dims`, for sizes from 1.")
        typical = min(self.asked.get(name, DimRange()).typical or typical, most)
        self._narrow(name, DimRange(min=1, typical=typical, max=most))

    def _is_minor(self, tensor: TensorInfo) -> bool:
        """Whether it is like a time step or a style vector, which often serves a whole batch."""
        rank = len(tensor.shape or [])
        is_lesser = any(len(other.shape or []) > rank for other in self.tensors)
        return self.broadcasts and is_lesser and (rank == 1 or tensor.dtype in FLOATS)

    def _users(self, symbol: int | str) -> list[TensorInfo]:
        return [tensor for tensor in self.tensors for size in tensor.shape or [] if size == symbol]

    def _split_first_axis(self, tensor: TensorInfo) -> None:
        shape, own = tensor.shape or [], f"{tensor.name}_0"
        if not shape or not isinstance(shared := shape[0], str) or own in self.symbols():
            return
        if any(len(other.shape or []) > len(shape) for other in self._users(shared)):
            shape[0], self.split[own] = own, shared
            self.ranges[own] = DimRange(max=self.ranges.get(shared, DimRange()).max)

    def rejoin(self, names: Collection[str]) -> bool:
        """Undoes the split of these symbols. False if there are none."""
        if changes := {name: self.split.pop(name) for name in names}:
            self._rename(dict(changes))
        return bool(changes)

    def stretchable(self) -> list[str]:
        """The symbols that are broadcast if they are 1, not tied to the size that they meet.

        Broadcasting costs a kernel. So it is kept from token ids and their masks, and from the
        unnamed sizes of inputs of one rank, which are nearly always equal.
        """
        found = []
        for tensor in sorted(self.tensors, key=lambda each: -len(each.shape or [])):
            for axis, size in enumerate(tensor.shape or []):
                is_named = size != f"{tensor.name}_{axis}" and tensor.dtype in FLOATS
                if (
                    isinstance(size, str)
                    and len(self._users(size)) == 1
                    and size not in self.derived
                ):
                    found += [size] * (self._is_minor(tensor) or (self.broadcasts and is_named))
        return found

    def _hold(self, name: str, cause: str) -> None:
        """Refuses a range in `dims` that goes beyond the one that is known."""
        asked, known = self.asked.get(name, DimRange()), self.ranges.get(name, DimRange())
        if known.max and (most := asked.max or asked.typical or asked.min or 0) > known.max:
            raise bad_shape(
                f"`dims` asks for {name} up to {most}, but {cause} at most {known.max}.",
                f"Lower it to {known.max} in `dims`, or export the model for larger sizes.",
            )
        least = asked.min if asked.min is not None else asked.typical or asked.max
        if known.min and least is not None and least < known.min:
            raise bad_shape(
                f"`dims` asks for {name} from {least}, but {cause} at least {known.min}.",
                f"Raise it to {known.min} in `dims`, or export the model for smaller sizes.",
            )

    def _check_change(self, name: str, old: str, new: int | str, first: int | str) -> None:
        known = self.ranges.get(old, DimRange())
        step, remainder = self.strides.get(old, (1, 0))
        if new != first and isinstance(new, int) and isinstance(first, int):
            raise bad_shape(f"The model's dimension {old!r} is given as both {first} and {new}.")
        if isinstance(new, int) and not (
            (known.min or 0) <= new <= (known.max or new) and new % step == remainder
        ):
            raise bad_shape(
                f"Input {name!r} was exported for {old} from {known.min or 0} to "
                f"{known.max or 'any size'} in steps of {step}, which leaves out {new}."
            )

    def _rename(self, changes: dict[str, int | str]) -> None:
        for tensor in self.tensors:
            if tensor.shape is not None:
                tensor.shape = [
                    changes.get(s, s) if isinstance(s, str) else s for s in tensor.shape
                ]
        ranges, self.ranges = self.ranges, {}
        for old, known in ranges.items():
            if isinstance(new := changes.get(old, old), str):
                self._narrow(new, known)
        self.strides = {str(changes.get(old, old)): step for old, step in self.strides.items()}
        self.own = {str(changes.get(old, old)): known for old, known in self.own.items()}
        self.split = {own: str(changes.get(old, old)) for own, old in self.split.items()}
        self.freed = {str(changes.get(old, old)) for old in self.freed}
        # Of two symbols that become one, each keeps to the other's range.
        asked, self.asked = self.asked, {}
        for old, wish in asked.items():
            new = str(changes.get(old, old))
            self.asked[new] = self.ranges.get(new, wish) if new in self.asked else wish
        self.derived = {}  # Conversion finds them again, under the new names.

    def _narrow(self, name: str, asked: DimRange) -> None:
        known = self.ranges.get(name, DimRange())
        low = max((s for s in (known.min, asked.min) if s is not None), default=None)
        high = min((s for s in (known.max, asked.max) if s is not None), default=None)
        if high is not None and (low or 0) > high:
            raise bad_shape(f"The model takes {name} only up to {high}.", "Lower it in `dims`.")
        typical = asked.typical or known.typical
        typical = typical and min(max(typical, low or 1), high or typical + (low or 0))
        self.ranges[name] = DimRange(min=low, typical=typical, max=high)

    def learn(self, fact: Learned) -> None:
        name, other = fact.name, dims.atom_of(fact.same_as or 0)
        # A split symbol follows the fate of the one that it stands in for.
        involved = {name, *map(str, dims.symbols_in(fact.same_as or 0))}
        if self.rejoin([own for own, old in self.split.items() if own in involved or old == name]):
            return
        if fact.high is not None:
            before = self.ranges.get(name, DimRange())
            self.ranges[name] = DimRange(max=fact.high)
            self.own[name] = DimRange(min=self.own.get(name, DimRange()).min, max=fact.high)
            self._hold(name, f"node {fact.node!r} takes")
            self._narrow(name, before)
        elif isinstance(other, Symbol):
            self._rename({name: other.name})
            self._hold(other.name, f"node {fact.node!r} ties it to a size of")
        elif isinstance(fact.same_as, Size):
            self.derived = {
                old: size
                for old, size in self.derived.items()
                if name not in map(str, dims.symbols_in(size))
            }
            self.derived[name] = fact.same_as
        else:
            self._refuse_pinning(fact)
            self._rename({name: fact.same_as or 0})
        finding = f"is {fact.same_as}" if fact.high is None else f"is at most {fact.high}"
        note = Diagnostic(
            code="dimension_constrained",
            severity="warning" if isinstance(fact.same_as, int) else "info",
            stage="import",
            message=f"Node {fact.node!r} works only if {name} {finding}, so the library "
            "requires it.",
            fix="If that is not meant, give the inputs' sizes in the spec's `shapes`, or export "
            "the model again.",
            nodes=[fact.node],
        )
        self.diagnostics += [] if note in self.diagnostics else [note]

    def _refuse_pinning(self, fact: Learned) -> None:
        asked = self.asked.get(fact.name, DimRange())
        if fact.name in self.freed or {asked.min, asked.max} - {None, fact.same_as}:
            raise bad_shape(
                f"The spec lets {fact.name} vary, but node {fact.node!r} works only if it is "
                f"{fact.same_as}.",
                "Leave that size as the file has it, or export the model again with it dynamic.",
            )

    def typical(self, name: str) -> int:
        """Where nothing says: one item, an image of 224 pixels a side, or 128 steps."""
        known = self.ranges.get(name, DimRange())
        shape = next(t.shape for t in self.tensors if name in (t.shape or [])) or []
        axis = shape.index(name)
        if "batch" in name.lower() or (axis == 0 and len(shape) > 1 and not _is_length(name)):
            guess = 1
        elif len(shape) == 4 and not _is_length(name):
            guess = 224 if axis > 1 or shape[3] in (1, 3) else 3
        else:
            guess = 16000 if "sample" in name.lower() else 128 if len(shape) < 5 else 32
        size = known.typical or min(max(guess, known.min or 1), known.max or 2**31)
        step, remainder = self.strides.get(name, (1, 0))
        size -= (size - remainder) % step
        return size if size >= max(known.min or 1, 1) else size + step


def _is_length(name: str) -> bool:
    return any(word in name.lower() for word in ("seq", "len", "time", "step", "frame"))


def _check_input(tensor: TensorInfo) -> None:
    if tensor.shape is None:
        raise bad_shape(
            f"The model does not say what shape input {tensor.name!r} has.",
            f'Give it in the spec: "shapes": {{"{tensor.name}": ["batch", 3, 224, 224]}}, say.',
        )
    check_type(tensor.name, tensor.dtype)


def check_type(name: str, dtype: str) -> None:
    if dtype not in DTYPES:
        raise KilnError(
            "unsupported_type",
            f"{name!r} is of type {dtype}, but a library takes and returns only tensors of "
            f"{', '.join(DTYPES)}.",
            "Move the conversion to and from that type out of the model, and export again.",
        )


def bad_shape(detail: str, fix: str = "Correct the spec's `shapes`.") -> KilnError:
    return KilnError("bad_shape", detail, fix)


def _unknown(field_name: str, kind: str, name: str, known: list[str]) -> KilnError:
    nearest = difflib.get_close_matches(name, known, 1, 0.4)
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return bad_shape(
        f"The spec's `{field_name}` names {name!r}, which is no {kind} of the model.",
        f"{hint}The model has {', '.join(map(repr, known)) or 'none'}.",
    )
