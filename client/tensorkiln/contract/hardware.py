"""What a worker can run, and a target with everything filled in."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel, Field

from tensorkiln.contract.problem import Diagnostic


class Cpu(BaseModel):
    name: str
    arch: str = Field(description="As in a target triple: x86_64 or aarch64")
    mcpu: str = Field(description="LLVM's name for it")
    features: list[str] = Field(default_factory=list, description="By LLVM's names")
    cores: int


class Gpu(BaseModel):
    name: str
    arch: str = Field(description="Such as sm_90")
    multiprocessors: int
    memory_bytes: int
    driver_cuda: str = Field(description="The newest CUDA version that the driver loads")


class Hardware(BaseModel):
    cpu: Cpu
    gpus: list[Gpu] = Field(default_factory=list)
    tools: list[str] | None = Field(None, description="Its compilers and linkers; null, unknown")

    def without_tools(self) -> Hardware:
        """For resolving a target whether or not this machine can build it."""
        return self.model_copy(update={"tools": None})


class Target(BaseModel):
    """A target as given, and as completed and repaired."""

    given: str | dict[str, Any]
    resolved: dict[str, Any] = Field(description="A whole TVM target object, with its host")
    name: str
    key: str = Field(description="Targets with one key share tuning records, e.g. cuda/sm_90")
    limits: dict[str, int | float] = Field(
        default_factory=dict, description="Facts about the device that TVM's object cannot hold"
    )
    architectures: list[str] = Field(
        default_factory=list,
        description="All that get machine code, oldest first: CUDA's, or several levels of x86-64",
    )
    repairs: list[Diagnostic] = Field(default_factory=list)

    @property
    def kind(self) -> str:
        return str(self.resolved["kind"])

    @property
    def is_cpu(self) -> bool:
        return self.kind == "llvm"
