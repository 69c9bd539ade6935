"""What a library says about itself. It is stored inside the file, and read without loading it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from tensorkiln.contract.hardware import Target
from tensorkiln.contract.manifest_file import MANIFEST_FORMAT, not_a_library, read_fields
from tensorkiln.contract.recipe import Recipe
from tensorkiln.contract.report import Signature
from tensorkiln.contract.stored_array import StoredArray

WEIGHTS_FILE = "weights.safetensors"


class CudaCode(BaseModel):
    architectures: list[str] = Field(description="Those with machine code")
    ptx: str | None = Field(None, description="The driver compiles for this and any newer card")
    shared_bytes: int = Field(0, description="The most dynamic shared memory that a block uses")
    driver_cuda: str = Field(description="The oldest CUDA version whose driver loads the code")
    compiler_cuda: str = Field(description="PTX needs a driver of at least this version")


class Metadata(BaseModel):
    """What an ONNX model says of itself, under ONNX Runtime's names."""

    producer_name: str = ""
    graph_name: str = ""
    graph_description: str = ""
    domain: str = ""
    description: str = ""
    version: int = 0
    custom_metadata_map: dict[str, str] = Field(default_factory=dict)


class Origin(BaseModel):
    """Nothing in it differs between two builds that should give the same bytes."""

    sha256: str = Field(description="Of the model, as in the report")
    spec: dict[str, Any] = Field(description="The fields that decide what the library computes")
    metadata: Metadata = Field(default_factory=Metadata)
    kernels: dict[str, list[str]] = Field(default_factory=dict, description="Each one's nodes")


class Manifest(BaseModel):
    format: int = MANIFEST_FORMAT
    entry: int = Field(0, description="The version of its C entry; 0 if it has none")
    signature: Signature | None = None
    origin: Origin | None = None
    target: Target
    toolchain: dict[str, str] = Field(default_factory=dict)
    needs: list[str] = Field(default_factory=list, description="At run time, in words")
    cuda: CudaCode | None = None
    libraries: list[str] = Field(default_factory=list, description="Vendor libraries, by file")
    initial_state: dict[str, StoredArray] = Field(default_factory=dict)
    recipe: Recipe = Field(default_factory=Recipe, description="With `weights: separate`")

    def read_initial_state(self) -> dict[str, Any]:
        return {name: stored.unpack() for name, stored in self.initial_state.items()}


def read_manifest(path: Path) -> Manifest:
    try:
        return Manifest.model_validate(read_fields(path))
    except ValidationError as error:
        raise not_a_library(path) from error
