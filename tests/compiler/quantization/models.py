"""Small float models with samples for them, and the files that ONNX Runtime quantizes them to."""

import numpy as np
from onnxruntime import quantization

from tensorkiln_compiler import pipeline
from tests.compiler.building import request_for, save_model

CNN = """(T[n, 3, 12, 12] x) => (T[n, 10] y) {
    [stem] a = Conv<pads=[1, 1, 1, 1]>(x, w1, b1)  r = Relu(a)
    p = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(r)
    [inner] c = Conv<pads=[1, 1, 1, 1]>(p, w2, b1)  s = Add(c, p)  t = Relu(s)
    [depthwise] d = Conv<pads=[1, 1, 1, 1], group=32>(t, w3, b1)
    j = Concat<axis=1>(d, t)
    [mix] m = Conv(j, w4)
    g = GlobalAveragePool(m)  f = Flatten(g)
    [head] y = Gemm<transB=1>(f, w5) }"""
CNN_WEIGHTS = {
    "w1": (32, 3, 3, 3),
    "b1": (32,),
    "w2": (32, 32, 3, 3),
    "w3": (32, 1, 3, 3),
    "w4": (24, 64, 1, 1),
    "w5": (10, 24),
}
PERCEPTRON = """(T[n, 64] x) => (T[n, 32] y) {
    [first] a = MatMul(x, w1)  r = Relu(a)
    [second] b = MatMul(r, w2)  t = Tanh(b)
    [third] y = MatMul(t, w3) }"""
PERCEPTRON_WEIGHTS = {"w1": (64, 96), "w2": (96, 96), "w3": (96, 32)}


def cnn(folder, **options):
    return save_model(folder, CNN, **options, **CNN_WEIGHTS)


def perceptron(folder, **weights):
    return save_model(folder, PERCEPTRON, **PERCEPTRON_WEIGHTS | weights)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, "float32")


def calibrated_request(model, arrays, target="native", **spec):
    request = request_for(model, target, **{"precision": "int8"} | spec)
    request.calibration = request.folder.with_suffix(".calibration.npz")
    np.savez(request.calibration, **arrays)
    return request


def calibrated(model, arrays, target="native", **spec):
    """The report of a build that must succeed."""
    report = pipeline.compile_model(calibrated_request(model, arrays, target, **spec))
    assert report.error is None, report.error.detail
    return report


def precisions(report):
    return {layer.name: layer.reason or layer.precision for layer in report.quantization.layers}


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, arrays):
        self._batches = iter([arrays])

    def get_next(self):
        return next(self._batches, None)


def by_onnxruntime(model, arrays, **options):
    path = model.with_name("quantized.onnx")
    quantization.quantize_static(model, path, _Reader(arrays), **options)
    return path
