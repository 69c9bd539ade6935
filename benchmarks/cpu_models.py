"""The models of the CPU benchmark, as ONNX files in a cache folder.

MiniLM is the published file. The others are the architectures from `transformers` with seeded
weights, which take as long to run as trained ones.
"""

import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "tensorkiln-benchmarks"
TOKENS = 128


@dataclass(frozen=True)
class Case:
    file: str
    batch: int = 1
    symbolic: bool = False
    group: str = field(default="main", kw_only=True)
    baseline: str | None = field(default=None, kw_only=True)


CASES = {
    "resnet50": Case("resnet50"),
    "mobilenetv2": Case("mobilenetv2"),
    "minilm": Case("minilm"),
    "vit": Case("vit"),
    "minilm-b16": Case("minilm", batch=16),
    "convnext": Case("convnext", group="unseen"),
    "distilbert": Case("distilbert", group="unseen"),
    "minilm-symbolic": Case("minilm", symbolic=True, group="variant", baseline="minilm"),
    "minilm-int8": Case("minilm-int8", group="variant", baseline="minilm"),
    "matmul512": Case("matmul512", group="variant"),
}
_PUBLISHED = {"minilm": "onnx/model.onnx", "minilm-int8": "onnx/model_quantized.onnx"}


def model_file(name):
    path = CACHE / f"{name}.onnx"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".part")
        if name in _PUBLISHED:
            from huggingface_hub import hf_hub_download

            source = hf_hub_download("Xenova/all-MiniLM-L6-v2", _PUBLISHED[name])
            draft.write_bytes(Path(source).read_bytes())
        elif name == "matmul512":
            _write_product(draft)
        else:
            _export(name, draft)
        draft.replace(path)
    return path


def inputs(case):
    """The model's inputs by name, in order."""
    rng = np.random.default_rng(0)
    if case.file == "matmul512":
        return {name: rng.standard_normal((512, 512), np.float32) for name in "ab"}
    if not case.file.startswith(("minilm", "distilbert")):
        return {"pixels": rng.standard_normal((case.batch, 3, 224, 224), np.float32)}
    ids = rng.integers(1000, 20000, (case.batch, TOKENS))
    text = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    return text if case.file == "distilbert" else text | {"token_type_ids": np.zeros_like(ids)}


def _write_product(path):
    import onnx

    text = """<ir_version: 8, opset_import: ["": 17]>
    product (float[512, 512] a, float[512, 512] b) => (float[512, 512] c) { c = MatMul(a, b) }"""
    path.write_bytes(onnx.parser.parse_model(text).SerializeToString())


def _export(name, path):
    import torch
    import transformers as hf

    torch.manual_seed(0)
    family, config = {
        "resnet50": (hf.ResNetForImageClassification, hf.ResNetConfig),
        "mobilenetv2": (hf.MobileNetV2ForImageClassification, hf.MobileNetV2Config),
        "vit": (hf.ViTForImageClassification, hf.ViTConfig),
        "convnext": (hf.ConvNextForImageClassification, hf.ConvNextConfig),
        "distilbert": (hf.DistilBertModel, hf.DistilBertConfig),
    }[name]
    options = {"convnext": {"layer_scale_init_value": 0.1}, "mobilenetv2": {"tf_padding": False}}
    model = family(config(num_labels=1000, **options.get(name, {})))
    arguments = {key: torch.from_numpy(value) for key, value in inputs(Case(name)).items()}
    with torch.no_grad():
        # Exporters drop biases of zero and merge equal tensors, which trained models do not have.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.02 * torch.randn_like(parameter)
        # Without real statistics the activations fade into denormal numbers, which are slow.
        norms = [m for m in model.modules() if isinstance(m, torch.nn.BatchNorm2d)]
        for norm in norms:
            norm.momentum = 1.0
        if norms:
            model.train()(torch.randn(2, 3, 224, 224))
    program = torch.onnx.export(
        model.eval(), tuple(arguments.values()), input_names=list(arguments), verbose=False
    )
    program.save(path, external_data=False)


if __name__ == "__main__":
    for wanted in sys.argv[1:]:
        print(model_file(wanted))
