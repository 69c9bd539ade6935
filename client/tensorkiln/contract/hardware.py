"""What a worker can run, and a target with everything filled in."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel, Field

from tensorkiln.contract.problem import Diagnostic

# Ends the name of a device whose times say nothing of a card's.
SOFTWARE = " (software)"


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


class Device(BaseModel):
    """One that OpenCL, Vulkan or ROCm offers."""

    kind: str = Field(description="As a target's")
    name: str
    arch: str = Field("", description="For ROCm, such as gfx90a")
    software: bool = Field(False, description="It runs on the CPU, as PoCL and lavapipe do")

    @property
    def label(self) -> str:
        """For times and tuning records."""
        return self.name + SOFTWARE * self.software


class Hardware(BaseModel):
    cpu: Cpu
    gpus: list[Gpu] = Field(default_factory=list)
    devices: list[Device] = Field(default_factory=list)
    tools: list[str] | None = Field(None, description="Its compilers and linkers; null, unknown")

    def devices_of(self, kind: str) -> list[Device]:
        return [each for each in self.devices if each.kind == kind]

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
