"""What to build: the spec that goes with a model."""

from __future__ import annotations

import difflib
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from tensorkiln.contract.problem import KilnError

Precision = Literal["model", "tf32", "fp16", "bf16", "int8", "fp8"]
EIGHT_BIT_PRECISIONS = ("int8", "fp8")
WeightPrecision = Literal["model", "int8", "int4"]
# In a shape, each of these is a size of its own, as -1 is.
UNNAMED = ("?", "-1", "None", "*")
Dimension = Annotated[int, Field(ge=0)] | Annotated[str, Field(min_length=1)]


class Strict(BaseModel):
    """Refuses an unknown field and names the nearest known one."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_fields(cls, given: Any) -> Any:
        for name in given if isinstance(given, dict) else ():
            if name not in cls.model_fields:
                nearest = difflib.get_close_matches(str(name).lower(), cls.model_fields, 1, 0.4)
                hint = f"did you mean {nearest[0]!r}? " if nearest else ""
                known = ", ".join(cls.model_fields)
                raise ValueError(f"unknown field {name!r}: {hint}The fields are {known}")
        return given


class DimRange(Strict):
    """The sizes that a symbolic dimension takes. Kernels are chosen and timed at `typical`."""

    min: int | None = Field(None, ge=0)
    typical: int | None = Field(None, ge=1)
    max: int | None = Field(None, ge=1)

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        sizes = [size for size in (self.min, self.typical, self.max) if size is not None]
        if sizes != sorted(sizes):
            raise ValueError(f"min, typical and max must not decrease, but they are {sizes}")
        return self


class Tuning(Strict):
    """`reuse` applies stored records, `tune` also measures within a budget, `off` does neither."""

    mode: Literal["reuse", "tune", "off"] = "reuse"
    seconds: float | None = Field(None, gt=0, allow_inf_nan=False)
    trials: int | None = Field(None, ge=1)
    workers: int = Field(1, ge=1, le=64, description="Share the kernels among up to this many")
    records_from: str | None = Field(
        None, pattern=r"^[0-9a-f]{24}$", description="Use this job's records, and no others"
    )

    @model_validator(mode="after")
    def _complete_budget(self) -> Self:
        has_budget = self.seconds is not None or self.trials is not None
        if has_budget and "mode" not in self.model_fields_set:
            self.mode = "tune"
        if self.mode == "tune" and not has_budget:
            self.seconds = 60
        if self.records_from and self.mode != "reuse":
            raise ValueError(
                "records_from repeats a job, so the mode must be reuse, with no budget"
            )
        return self

    @property
    def effort(self) -> float:
        """The budget as one number, in seconds, to compare jobs by. A trial counts as one."""
        return min(limit for limit in (self.seconds, self.trials, 1e9) if limit is not None)


class KvCache(Strict):
    """Makes a language model's keys and values state of the library, which is written in place."""

    max_length: int = Field(ge=2, le=1 << 24, description="In tokens, the prompt's among them")
    batch: int = Field(
        1,
        ge=1,
        le=256,
        description="The texts that it holds, each of that length",
        exclude_if=lambda batch: batch == 1,  # So that it changes no other spec's digest.
    )
    precision: Literal["model", "fp16"] = Field(
        "model",
        description="`fp16` rounds a float32 model's keys and values, which halves the cache",
        exclude_if=lambda precision: precision == "model",
    )
    stop_tokens: list[Annotated[int, Field(ge=0)]] | None = Field(
        None, max_length=256, description="Those that end a text. By default, the module's own"
    )


class Accuracy(Strict):
    """What a build in lower precision must keep of the float model, on held-out samples."""

    metric: Literal["cosine", "top1", "relative_l2"]
    limit: float = Field(
        ge=0, allow_inf_nan=False, description="The least cosine or top1, or the most relative_l2"
    )

    @model_validator(mode="after")
    def _check_limit(self) -> Self:
        if self.metric != "relative_l2" and self.limit > 1:
            raise ValueError(f"{self.metric} is at most 1, so write a limit such as 0.99")
        return self

    def error(self, value: float) -> float:
        """A value of the metric as a distance from the float model."""
        return value if self.metric == "relative_l2" else 1 - value

    def holds(self, value: float) -> bool:
        return self.error(value) <= self.error(self.limit)

    def spell(self) -> str:
        bound = "at most" if self.metric == "relative_l2" else "at least"
        return f"a {self.metric} of {bound} {self.limit:.10g}"


class Spec(Strict):
    """Everything about a build but the model. Only `target` is required."""

    target: str | dict[str, Any] = Field(
        description="What to build for: `native` (a worker's CPU), `cuda` (a worker's GPU), "
        "a name such as `h100`, `rtx-4090`, `sm_89` or `x86-64-v3`, or a TVM target object. "
        "`GET /v1/targets` lists the names"
    )
    shapes: dict[str, list[Dimension]] = Field(
        default_factory=dict, description="For each input, its sizes. A string stays symbolic"
    )
    dims: dict[str, DimRange] = Field(
        default_factory=dict, description="For each symbol, its range"
    )
    precision: Precision = Field("model", description="Inputs and outputs keep their types")
    keep_precision: list[Annotated[str, Field(min_length=1, max_length=500)]] = Field(
        default_factory=list,
        max_length=256,
        description="Patterns of node names, with * and ?, that stay in the model's own precision",
    )
    accuracy: Accuracy | None = Field(
        None, description="Layers go back to float until this holds, or the job fails"
    )
    weight_precision: WeightPrecision = Field(
        "model", description="Rounds the weights of matrix products, and keeps them packed"
    )
    kv_cache: KvCache | None = Field(None, description="For a model that generates text")
    tuning: Tuning = Field(default_factory=Tuning)
    libraries: bool = Field(False, description="Allow calls to cuBLASLt and cuDNN")
    weights: Literal["embedded", "separate"] = Field(
        "embedded", description="`separate` puts them in a file beside the library"
    )
    verify: Literal["auto", "require", "off"] = Field(
        "auto", description="`require` waits for a worker with the target's hardware"
    )
    cache: Literal["use", "refresh"] = Field(
        "use", description="`refresh` builds and measures again, whatever the build cache has"
    )
    dump_ir: bool = Field(False, description="Keep the IR after each stage, for the report")

    @model_validator(mode="after")
    def _check_rounded_weights(self) -> Self:
        if self.weight_precision != "model" and self.weights == "separate":
            raise ValueError(
                "weight_precision rounds weights in the build, so they must be embedded"
            )
        return self

    @model_validator(mode="after")
    def _check_eight_bits(self) -> Self:
        if self.kv_cache and (self.accuracy or self.precision in EIGHT_BIT_PRECISIONS):
            raise ValueError(
                "kv_cache goes with neither accuracy nor an eight-bit precision: "
                "use weight_precision"
            )
        if self.precision in EIGHT_BIT_PRECISIONS and self.weights == "separate":
            raise ValueError(
                f"{self.precision} rounds weights in the build, so they must be embedded"
            )
        if self.precision in EIGHT_BIT_PRECISIONS and self.weight_precision != "model":
            raise ValueError(f"{self.precision} rounds the weights too: leave out weight_precision")
        return self

    @field_validator("shapes", mode="before")
    @classmethod
    def _mark_unnamed_sizes(cls, shapes: Any) -> Any:
        def marked(shape: Any) -> Any:
            is_list = isinstance(shape, list | tuple)
            return ["?" if size in (-1, None) else size for size in shape] if is_list else shape

        return {n: marked(s) for n, s in shapes.items()} if isinstance(shapes, dict) else shapes


def check_samples(spec: Spec, has_calibration: bool, has_inputs: bool) -> None:
    """Nothing is calibrated or measured on made-up inputs."""
    fix = "Give an .npz file of real samples as `calibration` (--calibration FILE)."
    if spec.precision in EIGHT_BIT_PRECISIONS and not has_calibration:
        detail = f"`precision` is {spec.precision}, which needs calibration samples."
    elif spec.accuracy and not (has_calibration or has_inputs):
        detail = "`accuracy` needs samples to be measured on."
    elif spec.kv_cache and has_calibration:
        detail, fix = "A model with `kv_cache` takes no calibration samples.", "Leave them out."
    else:
        return
    raise KilnError("invalid_calibration", detail, fix)
