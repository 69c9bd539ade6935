"""Calibration files: how they are cut into calls, and what is said of unfit ones."""

import io
import tracemalloc
import zipfile

import numpy as np
import pytest

from tensorkiln.contract.limits import Limits
from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.report import Signature, TensorInfo
from tensorkiln.contract.spec import DimRange
from tensorkiln_compiler.quantization.samples import samples_for
from tensorkiln_compiler.request import Request

X, IDS = np.arange(40, dtype="float32").reshape(10, 4), np.arange(20).reshape(10, 2)


def opened(folder, content, batch="n", limits=None, inputs=None):
    path = folder / "calibration"
    with path.open("wb") as file:
        file.write(content) if isinstance(content, bytes) else np.savez(file, **content)
    inputs = inputs or {"x": ("float32", [batch, 4]), "ids": ("int32", [batch, 2])}
    signature = Signature(
        inputs=[TensorInfo(name=n, dtype=t, shape=s) for n, (t, s) in inputs.items()],
        outputs=[],
        dims={"n": DimRange(), "length": DimRange(max=3)},
    )
    request = Request.model_construct(calibration=path, limits=limits or Limits())
    return samples_for(signature, request, calibrates=True)


def firsts(calls):
    return [(call.arrays[0][:, 0] // 4).tolist() for call in calls()]


@pytest.mark.parametrize(
    "arrays",
    [
        {"x": X, "ids": IDS, "labels": np.array(["unread"])},
        {"ids": IDS[:, None], "x": X[:, None]},
        {"arr_0": np.asfortranarray(X).astype(">f8"), "arr_1": IDS.astype("float32")},
    ],
)
def test_each_sample_is_either_calibrated_on_or_held_out(tmp_path, arrays):
    samples = opened(tmp_path, arrays)
    assert firsts(samples.held_out) == [[1], [5], [8]]
    assert firsts(samples.calibration) == [[n] for n in (0, 2, 3, 4, 6, 7, 9)]
    x, ids = next(samples.held_out()).arrays
    np.testing.assert_array_equal(x, X[1:2], strict=True)
    np.testing.assert_array_equal(ids, IDS[1:2].astype("int32"), strict=True)


def test_a_fixed_batch_is_filled_up_with_its_own_samples(tmp_path):
    samples = opened(tmp_path, {"x": X, "ids": IDS}, batch=4)
    assert firsts(samples.calibration) == [[0, 2, 3, 4], [6, 7, 9, 6]]
    assert firsts(samples.held_out) == [[1, 5, 8, 1]]
    assert [call.samples for call in samples.calibration()] == [4, 3]


def test_samples_are_streamed(tmp_path):
    content = io.BytesIO()
    np.savez_compressed(content, x=np.zeros((200, 50_000), "float32"))
    tracemalloc.start()
    samples = opened(tmp_path, content.getvalue(), inputs={"x": ("float32", [1, 50_000])})
    count, (_, peak) = sum(1 for _ in samples.calibration()), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 150 and peak < 4_000_000


def cut_off():
    whole, content = io.BytesIO(), io.BytesIO()
    np.save(whole, X)
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("x.npy", whole.getvalue()[:-9])
        with archive.open("ids.npy", "w") as file:
            np.save(file, IDS)
    return content.getvalue()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "it is empty"),
        (b"x,ids\n1,2\n", "not an .npz file"),
        (cut_off(), "'x' cannot be read: it is cut off"),
        ({"x": X}, "no array 'ids'"),
        ({"x": X[:0], "ids": IDS[:0]}, "'x' has the shape [0, 4], so holds no sample"),
        ({"x": X[:1], "ids": IDS[:1]}, "'x' holds 1 sample"),
        ({"x": X, "ids": IDS[:7]}, "'ids' holds 7 samples, but 'x' holds 10"),
        ({"x": X[:, :3], "ids": IDS}, "'x', of shape [10, 3], does not fit"),
        ({"x": X, "ids": IDS + 0.5}, "'ids' does not fit"),
        ({"x": np.where(X == 29, np.nan, X), "ids": IDS}, "'x' has NaN or infinity in sample 7"),
        ({"x": X.astype(float) * 1e300, "ids": IDS}, "'x' has NaN or infinity in sample 0"),
        ({"x": X.astype(object), "ids": IDS}, "'x' cannot be read: it holds values of type object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unfit_file_is_refused_with_its_cause(tmp_path, content, words):
    with pytest.raises(KilnError) as caught:
        opened(tmp_path, content)
    assert caught.value.problem.code == "invalid_calibration"
    assert words in caught.value.problem.detail


def test_a_size_outside_its_range_is_refused(tmp_path):
    with pytest.raises(KilnError, match=r"'x'.*length = 4, outside its range"):
        opened(tmp_path, {"x": X}, inputs={"x": ("float32", ["n", "length"])})


def test_a_file_that_unpacks_to_too_much_is_refused(tmp_path):
    with pytest.raises(KilnError, match="the limit is 100"):
        opened(tmp_path, {"x": X, "ids": IDS}, limits=Limits(max_unpacked_bytes=100))
