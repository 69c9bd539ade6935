"""The report of a build. It never claims more than was run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field

from tensorkiln.contract.hardware import Target
from tensorkiln.contract.problem import Diagnostic, Problem
from tensorkiln.contract.records import TuningRecord
from tensorkiln.contract.spec import Accuracy, DimRange, Precision

REPORT_FORMAT = 1
_STEERED = {"If", "Loop", "NonZero", "NonMaxSuppression", "cond", "while_loop", "nonzero"}


class ModelInfo(BaseModel):
    name: str
    sha256: str
    size: int
    format: Literal["onnx", "pt2"] | None = None
    producer: str | None = None
    nodes: int | None = None
    weight_bytes: int | None = None
    operators: dict[str, int] = Field(default_factory=dict)
    data_files: list[str] = Field(
        default_factory=list, description="Those in which an ONNX model keeps its weights"
    )


class TensorInfo(BaseModel):
    name: str
    dtype: str
    shape: list[int | str] | None = Field(description="A string is symbolic; null, unknown rank")

    def spell(self) -> str:
        shape = "of any shape" if self.shape is None else f"[{', '.join(map(str, self.shape))}]"
        return f"{self.dtype} {shape}"


class CacheInfo(BaseModel):
    """The keys and values of a language model."""

    max_length: int
    batch: int = 1
    tensors: list[str] = Field(description="The state that calls write in place, by its inputs")
    stop_tokens: list[int] = Field(default_factory=list)


class Signature(BaseModel):
    """The tensors that `main` takes and returns, in order."""

    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    dims: dict[str, DimRange] = Field(default_factory=dict)
    weights: list[TensorInfo] = Field(
        default_factory=list, description="With `weights: separate`: passed after the inputs"
    )
    state: dict[str, str] = Field(
        default_factory=dict, description="For each input that is state, the output that follows it"
    )
    optional: list[str] = Field(
        default_factory=list,
        description="The inputs and outputs that may be absent. Each has a first axis of 0 or 1",
    )
    squeezed: dict[str, list[int]] = Field(
        default_factory=dict,
        description="For an output, the axes that the original drops where their size is 1",
    )
    own_dims: dict[str, DimRange] = Field(
        default_factory=dict, description="The bounds that the model itself sets, whatever the spec"
    )
    kv_cache: CacheInfo | None = None

    def way_to(self, symbol: str, size: int) -> str:
        """How to get a library that takes a size which this one does not."""
        own = self.own_dims.get(symbol, DimRange())
        if own.max is not None and size > own.max:
            return f"export the model for larger sizes: it takes at most {own.max} itself"
        if own.min is not None and size < own.min:
            return f"export the model for smaller sizes: it takes at least {own.min} itself"
        wider = '"min": 0 under `dims`' if size == 0 else "wider `dims`"
        return f"compile the model again with {wider}"

    def as_called(self, tensor: TensorInfo) -> TensorInfo:
        """As a caller of `load` sees it: an optional one without its first axis."""
        if tensor.name not in self.optional:
            return tensor
        return tensor.model_copy(update={"shape": (tensor.shape or [])[1:]})

    def returned_shape(self, name: str, shape: Sequence[int]) -> list[int] | None:
        """That in which `load` returns an output. None for one that is absent."""
        if name in self.optional:
            return list(shape[1:]) if shape[0] else None
        dropped = self.squeezed.get(name, ())
        return [size for axis, size in enumerate(shape) if size != 1 or axis not in dropped]

    def absent_shape(self, tensor: TensorInfo, sizes: Mapping[str, int]) -> list[int]:
        """That of an optional input that is left out, given the sizes of the other inputs."""
        pairs = zip(tensor.shape or [], self.typical_shape(tensor), strict=True)
        return [0, *[sizes.get(str(size), typical) for size, typical in pairs][1:]]

    def typical_shape(self, tensor: TensorInfo) -> list[int]:
        sizes = {name: each.typical or each.min or 1 for name, each in self.dims.items()}
        return [
            size if isinstance(size, int) else sizes.get(size, 1) for size in tensor.shape or ()
        ]

    def lines(self) -> list[str]:
        """For people to read."""
        cached = self.kv_cache.tensors if self.kv_cache else []
        hidden = {*cached, *map(self.state.get, cached)}
        lines = [
            f"{kind:8}{each.name}: {self.as_called(each).spell()}"
            + ", optional" * (each.name in self.optional)
            for kind, tensors in (("input", self.inputs), ("output", self.outputs))
            for each in tensors
            if each.name not in hidden
        ]
        lines += [f"state   {x} becomes {y}" for x, y in self.state.items() if x not in hidden]
        if self.kv_cache:
            texts = f"{self.kv_cache.batch} texts of " * (self.kv_cache.batch > 1)
            lines.append(
                f"cache   {texts}{self.kv_cache.max_length} tokens, in {len(cached)} tensors"
            )
        for name, size in self.dims.items():
            low = 1 if size.min is None else size.min
            lines.append(f"size    {name}: {low} to {size.max or 'any'}")
        return lines + [f"weights {len(self.weights)} separate tensors"] * bool(self.weights)


class StageTime(BaseModel):
    name: str
    seconds: float
    status: Literal["ok", "failed"] = "ok"


class Kernel(BaseModel):
    name: str
    source: str = Field(description="Where its schedule came from")
    key: str = Field("", description="The `kernel` of its tuning records")
    settings: dict[str, Any] = Field(default_factory=dict)
    nodes: list[str] = Field(default_factory=list)
    calls: int = 1
    time_us: float | None = Field(None, description="One call, where measured")
    share: float | None = Field(None, description="Of the time in all kernels")
    flops: float | None = None
    bytes: int | None = None
    roofline: float | None = Field(None, description="The device's best possible time over ours")
    reused: bool = Field(False, description="Chosen by a stored tuning record")


class KernelTuning(BaseModel):
    name: str
    trials: int
    before_us: float
    after_us: float


class TuningSummary(BaseModel):
    mode: str = "off"
    trials: int = 0
    failed: int = 0
    failures: dict[str, int] = Field(default_factory=dict, description="Failed trials by reason")
    reused: int = Field(0, description="Kernels chosen by stored records")
    seconds: float = 0
    first_trial_seconds: float | None = None
    kernels: list[KernelTuning] = Field(default_factory=list)
    curve: list[tuple[float, float]] = Field(
        default_factory=list, description="Seconds spent, and microseconds in the tuned kernels"
    )
    records: list[TuningRecord] = Field(
        default_factory=list, description="Those that chose this library's kernels"
    )


class OutputCheck(BaseModel):
    name: str
    passed: bool
    max_abs_error: float | None = None
    relative_l2: float | None = None
    limit: float | None = Field(
        None, description="What `relative_l2` was held to. Evidence raises it only as far as needed"
    )
    detail: str | None = None


class VerificationRun(BaseModel):
    inputs: Literal["given", "seeded"]
    example: bool = Field(False, description="The inputs were given in the model's own file")
    dims: dict[str, int] = Field(default_factory=dict)
    outputs: list[OutputCheck] = Field(default_factory=list)

    @property
    def origin(self) -> str:
        """Where the inputs came from, for people to read."""
        return "example" if self.example else self.inputs


class Verification(BaseModel):
    status: Literal["passed", "graph_only", "not_run", "failed"] = "not_run"
    reason: str | None = None
    reference: str | None = None
    device: str | None = None
    runs: list[VerificationRun] = Field(default_factory=list)


Reason = Literal["asked", "no_gain", "overflow", "accuracy"]


class LayerPrecision(BaseModel):
    name: str
    precision: str
    reason: Reason | None = Field(None, description="Why it is not lowered")
    error: float | None = Field(
        None, description="The relative L2 error of its result, with that of the layers before it"
    )
    sensitivity: float | None = Field(
        None, description="That of the outputs when it alone is lowered, if `accuracy` needed it"
    )


class OutputAccuracy(BaseModel):
    name: str
    is_real: bool = True
    cosine: float = Field(description="The mean over the samples")
    top1: float = Field(description="The share of rows whose largest entry is in the same place")
    relative_l2: float


class Baseline(BaseModel):
    """The same model, built in the precision that eight or sixteen bits replace."""

    precision: Precision
    size: int
    ms: float | None = None
    library_ms: float | None = Field(None, description="This library's, in turns with it")
    unreliable: bool = False

    def spell(self) -> str:
        return "in the model's precision" if self.precision == "model" else f"in {self.precision}"


class Quantization(BaseModel):
    """How far the library is from the float model. `verification` says whether it is right."""

    precision: Precision
    calibration_samples: int
    held_out_samples: int
    on_target: bool = Field(False, description="Otherwise a CPU build of the same graph was run")
    outputs: list[OutputAccuracy] = Field(default_factory=list)
    guard: Accuracy | None = None
    achieved: float | None = Field(None, description="The guard's metric")
    layers: list[LayerPrecision] = Field(default_factory=list)
    baseline: Baseline | None = None

    @property
    def worst_output(self) -> OutputAccuracy | None:
        judged = [each for each in self.outputs if each.is_real] or self.outputs
        return max(judged, key=lambda each: each.relative_l2, default=None)

    def spell_layers(self) -> str:
        counts = Counter(layer.precision for layer in self.layers)
        return ", ".join(f"{count} in {name}" for name, count in counts.most_common())


class Latency(BaseModel):
    median_ms: float
    min_ms: float
    spread_ms: tuple[float, float] | None = Field(None, description="Holds 8 calls in 10")
    unreliable: bool = Field(False, description="Other work disturbed the measurement, twice")
    runs: int
    device: str
    inputs: str | None = Field(None, description="`seeded`, or the digest of the given ones")
    input_values: int | None = Field(None, description="The count of values in all inputs")
    depends_on_data: bool = Field(False, description="Other values may take another time")
    dims: dict[str, int] = Field(default_factory=dict)
    reference_ms: float | None = Field(None, description="The original runtime, on the CPU")
    reference_spread_ms: tuple[float, float] | None = None

    def circumstances(self) -> str:
        sizes = ", ".join(f"{name}={size}" for name, size in self.dims.items())
        inputs = "seeded inputs" if self.inputs == "seeded" else "the given inputs"
        caveat = ". Other values may take another time" * self.depends_on_data
        return f"on {inputs}{f', at {sizes}' * bool(sizes)}{caveat}"

    def spell(self) -> str:
        spread = " ({:.4g} to {:.4g})".format(*self.spread_ms) if self.spread_ms else ""
        return f"{self.median_ms:.4g} ms{spread}{', unreliable' * self.unreliable}"


class Memory(BaseModel):
    weight_bytes: int | None = None
    workspace_bytes: int | None = Field(None, description="Planned for intermediate tensors")
    build_peak_bytes: int | None = None


class Artifact(BaseModel):
    sha256: str
    size: int
    needs: list[str] = Field(default_factory=list, description="At run time")
    cuda_graph: bool = False
    c_entry: bool = Field(False, description="Whether it runs without TVM, through tensorkiln.h")


class Report(BaseModel):
    schema_version: int = REPORT_FORMAT
    model: ModelInfo
    target: Target
    signature: Signature | None = None
    stages: list[StageTime] = Field(default_factory=list)
    kernels: list[Kernel] = Field(default_factory=list)
    tuning: TuningSummary = Field(default_factory=TuningSummary)
    verification: Verification = Field(default_factory=Verification)
    quantization: Quantization | None = None
    latency: Latency | None = None
    latencies: list[Latency] = Field(
        default_factory=list, description="For each set of sample inputs, if there are several"
    )
    memory: Memory = Field(default_factory=Memory)
    diagnostics: list[Diagnostic] = Field(default_factory=list)
    toolchain: dict[str, str] = Field(default_factory=dict)
    artifact: Artifact | None = None
    error: Problem | None = None

    def depends_on_data(self) -> bool:
        """Whether the inputs' values, and not only their sizes, may decide the amount of work."""
        signature = self.signature or Signature(inputs=[], outputs=[])
        given = {size for each in signature.inputs for size in each.shape or ()}
        shapes = [["?"] if each.shape is None else each.shape for each in signature.outputs]
        sizes = {size for shape in shapes for size in shape if isinstance(size, str)}
        names = {part for operator in self.model.operators for part in operator.split(".")}
        return bool(sizes - given or _STEERED & names)


class Inspection(BaseModel):
    """What a model file says of itself, and what in it cannot be compiled."""

    model: ModelInfo
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    dims: dict[str, DimRange] = Field(
        default_factory=dict, description="The bounds that the file itself puts on its symbols"
    )
    unsupported: list[Diagnostic]

    @classmethod
    def of(cls, report: Report) -> Inspection:
        """From the report of a job that only inspected."""
        signature = report.signature or Signature(inputs=[], outputs=[])
        return cls(
            model=report.model,
            inputs=signature.inputs,
            outputs=signature.outputs,
            dims=signature.dims,
            unsupported=[note for note in report.diagnostics if note.severity == "error"],
        )
