"""Float models, and the files that ONNX Runtime's quantizer makes of them, in a cache folder.

python -m benchmarks.int8.files NAME ...
"""

import sys
from contextlib import redirect_stdout

import onnx
import onnx.version_converter
from onnxruntime import quantization
from onnxruntime.quantization import CalibrationMethod, QuantFormat, QuantType

from benchmarks import cpu_models
from benchmarks.int8 import samples

FOLDER = cpu_models.CACHE / "int8"
CALIBRATION_COUNT = 48
# The first opset that has them.
_SCALES_BY_CHANNEL = 13
_PRODUCTS = {"op_types_to_quantize": ["MatMul"], "extra_options": {"MatMulConstBOnly": True}}
# What follows the model's name, and the quantizer's options for it.
_FORMS = {
    "qdq": {},
    "qoperator": {"quant_format": QuantFormat.QOperator},
    "percentile": {"calibrate_method": CalibrationMethod.Percentile},
    "products": _PRODUCTS,
    "products-percentile": _PRODUCTS | {"calibrate_method": CalibrationMethod.Percentile},
}


class Reader(quantization.CalibrationDataReader):
    def __init__(self, batches):
        self._batches = iter(batches)

    def get_next(self):
        return next(self._batches, None)


def inputs_for(name, part, count):
    return (samples.tokens if name.startswith("minilm") else samples.images)(part, count)


def model_file(name):
    """`name` is a model, such as resnet50, or a form of it, such as resnet50-qdq."""
    model, _, form = name.partition("-")
    if form == "dynamic":
        return cpu_models.model_file(f"{model}-int8")
    if not form and model != "resnet50":
        return cpu_models.model_file(model)
    path = FOLDER / f"{name}.onnx"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".part.onnx")
        if form:
            with redirect_stdout(sys.stderr):  # Its remarks would land in a table.
                _quantize(model, draft, _FORMS[form])
        else:
            _export_classifier(draft)
        draft.replace(path)
    return path


def _quantize(model, path, options):
    """As its manual advises for x86: unsigned activations, and signed weights by channel."""
    source = onnx.load(model_file(model))
    if source.opset_import[0].version < _SCALES_BY_CHANNEL:
        source = onnx.version_converter.convert_version(source, _SCALES_BY_CHANNEL)
    quantization.quantize_static(
        source,
        path,
        Reader(samples.one_by_one(inputs_for(model, "calibration", CALIBRATION_COUNT))),
        per_channel=True,
        activation_type=QuantType.QUInt8,
        weight_type=QuantType.QInt8,
        **options,
    )


def _export_classifier(path):
    import torch
    from transformers import ResNetForImageClassification

    model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    example = torch.zeros(1, 3, samples.SIDE, samples.SIDE)
    exported = torch.onnx.export(model, (example,), input_names=["pixels"], verbose=False)
    proto = exported.model_proto
    # The quantizer transposes a Gemm's weight, and would then reject its recorded shape.
    del proto.graph.value_info[:]
    onnx.save(proto, path)


if __name__ == "__main__":
    for wanted in sys.argv[1:]:
        print(model_file(wanted))
