"""Turns a model file into Relax."""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.report import ModelInfo, Signature, TensorInfo
from tensorkiln.spec import DimRange
from tensorkiln_compiler.frontends.model import ImportedModel, Traits
from tensorkiln_compiler.request import Request


class _Original:
    def __init__(self, name: str, run: Any) -> None:
        self.name, self._run = name, run

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return list(self._run(inputs))


def import_model(request: Request, info: ModelInfo) -> ImportedModel:
    if zipfile.is_zipfile(request.model):
        import torch
        from tvm.relax.frontend.torch import from_exported_program

        with request.model.open("rb") as file:
            program = torch.export.load(file)
        module = from_exported_program(program, unwrap_unit_return_tuple=True)
        info.format = "pt2"
        original = _Original("PyTorch", lambda inputs: [
            out.detach().numpy()
            for out in torch.utils._pytree.tree_leaves(program.module()(*map(torch.tensor, inputs)))
        ])  # fmt: skip
    else:
        import onnx
        import onnxruntime
        from tvm.relax.frontend.onnx import from_onnx

        module = from_onnx(onnx.load(request.model, format="protobuf"))
        info.format = "onnx"
        session = onnxruntime.InferenceSession(request.model)
        names = [value.name for value in session.get_inputs()]
        original = _Original(
            "ONNX Runtime", lambda inputs: session.run(None, dict(zip(names, inputs, strict=True)))
        )

    def describe(name: str, ty: Any) -> TensorInfo:
        shape = [getattr(size, "value", str(size)) for size in ty.shape or []]
        return TensorInfo(name=name, dtype=str(ty.dtype.dtype), shape=shape)

    main = module["main"]
    inputs = [describe(param.name, param.ty) for param in main.params]
    results = getattr(main.ret_ty, "fields", [main.ret_ty])
    outputs = [describe(f"output_{index}", ty) for index, ty in enumerate(results)]
    dims = {s: DimRange(typical=4) for t in inputs for s in t.shape or [] if isinstance(s, str)}
    traits = Traits(float_types={"float32"} | {t.dtype for t in outputs if "float" in t.dtype})
    traits.layers = 20
    return ImportedModel(module, Signature(inputs=inputs, outputs=outputs, dims=dims), original,
                         traits=traits)  # fmt: skip
