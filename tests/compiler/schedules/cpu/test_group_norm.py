"""Group and instance norms are one kernel with their scales and activation, in either layout."""

import numpy as np
import pytest

from tests.compiler.building import save_model
from tests.compiler.frontends.models import verified
from tests.compiler.schedules.cpu.building import sample


def normalized(x, groups):
    rows = x.astype("float64").reshape(len(x), groups, -1)
    centred = rows - rows.mean(2, keepdims=True)
    return (centred / np.sqrt(rows.var(2, keepdims=True) + 1e-5)).reshape(x.shape)


@pytest.mark.parametrize(("channels", "groups", "height"), [(70, 70, 23), (96, 4, "h"), (6, 2, 23)])
def test_a_norm_of_a_channels_last_image(tmp_path, channels, groups, height):
    text = f"""(T[n, {height}, 29, {channels}] x) => (T[] y) {{
        t = Transpose<perm = [0, 3, 1, 2]>(x)
        g = GroupNormalization<num_groups = {groups}>(t, w, b)
        r = Relu(g)  y = Transpose<perm = [0, 2, 3, 1]>(r) }}"""
    w, b = sample(2, channels)
    report, run = verified(save_model(tmp_path, text, opset=21, w=w, b=b))
    assert [kernel.source for kernel in report.kernels] == ["cpu.group_norm"]
    for shape in [(2, 23), *[(1, 1), (3, 40)] * (height == "h")]:
        # Far from zero, where the mean of squares would cancel, and with a slope down the image.
        x = sample(*shape, 29, channels) + np.float32(300 + np.arange(shape[1]) / 9)[:, None, None]
        wanted = normalized(x.transpose(0, 3, 1, 2), groups).transpose(0, 2, 3, 1) * w + b
        np.testing.assert_allclose(run(x)[0], np.maximum(wanted, 0), atol=3e-4)


def test_an_instance_norm_of_planes(tmp_path):
    text = "(T[2, 5, 9, 11] x) => (T[] y) { g = InstanceNormalization(x, w, b)  y = Relu(g) }"
    (w, b), x = sample(2, 5, 1, 1), sample(2, 5, 9, 11)
    report, run = verified(save_model(tmp_path, text, w=w.ravel(), b=b.ravel()))
    assert [kernel.source for kernel in report.kernels] == ["cpu.rows"]
    np.testing.assert_allclose(run(x)[0], np.maximum(normalized(x, 5) * w + b, 0), atol=1e-5)


def test_one_group_is_one_row(tmp_path):
    text = "(T[n, 5, m] x) => (T[] y) { y = GroupNormalization<num_groups = 1>(x, w, b) }"
    (w, b), x = sample(2, 5, 1), sample(3, 5, 77)
    report, run = verified(save_model(tmp_path, text, opset=21, w=w.ravel(), b=b.ravel()))
    assert "cpu.rows" in {kernel.source for kernel in report.kernels}
    np.testing.assert_allclose(run(x)[0], normalized(x, 1) * w + b, atol=1e-5)
