"""Indices and lengths that ONNX's layers take from the data."""

import numpy as np
import pytest

from tests.compiler.frontends.models import TARGETS, save_onnx, verified


@pytest.mark.parametrize("target", TARGETS)
def test_unpooling_indices_and_sequence_lengths_are_checked(tmp_path, target):
    text = """(float[1, 1, 2] x, int64[1, 1, 2] at, float[3, 2, 4] steps, int32[2] lengths)
              => (float a, float b) {
        a = MaxUnpool<kernel_shape = [2], strides = [2]>(x, at)
        b = RNN<hidden_size = 5>(steps, w, r, , lengths)
    }"""
    x, at = np.float32([[[1, 2]]]), np.int64([[[1, 3]]])
    steps, lengths = np.ones((3, 2, 4), "float32"), np.int32([3, 1])
    model = save_onnx(tmp_path, text, w=(1, 5, 4), r=(1, 5, 5))
    _, run = verified(model, [x, at, steps, lengths], target)
    with pytest.raises(RuntimeError, match="'a' has the index 4, outside 0 to 3"):
        run(x, at + 1, steps, lengths)
    with pytest.raises(RuntimeError, match="'b' has a length of 4, outside 0 to 3"):
        run(x, at, steps, lengths + 1)
