"""A library says what it is, and stands in for the model that it came from."""

import hashlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest

import tensorkiln
from tensorkiln.cli import main
from tests.compiler.frontends.models import save_onnx
from tests.tiny_models import linear, save_apart

TEXT = """(float[n, 8] x, int64[n] picks) => (float[n, 8] y, double[n, 8] z) {
    [product] p = MatMul(x, w)  [bend] y = Tanh(p)
    [pick] g = Gather(w, picks)  [widen] z = Cast <to = 11> (g)
}"""
NAMES = json.dumps({"0": "gâteau", "1": "\x1b[31mcat"}, ensure_ascii=False)
FEED = {"x": np.linspace(-1, 1, 24, dtype="float32").reshape(3, 8), "picks": np.int64([0, 7, 2])}


@pytest.fixture(scope="module")
def built(service, tmp_path_factory):
    path = save_onnx(tmp_path_factory.mktemp("origin"), TEXT, w=(8, 8))
    model = onnx.load(path)
    model.producer_name, model.doc_string, model.domain, model.model_version = "a", "b", "c", 4
    onnx.helper.set_model_props(model, {"names": NAMES})
    onnx.save(model, path)
    spec, labels = {"target": "native", "dims": {"n": {"max": 99}}}, {"commit": "4f2a9c1"}
    return path, service.compile(path, spec, output=path.with_suffix(".so"), labels=labels)


def test_inspect_leads_from_a_file_back_to_its_commit(service, built, capsys, monkeypatch):
    path, build = built
    monkeypatch.setenv("TENSORKILN_SERVER", service.url)
    assert main(["inspect", str(build.library)]) == 0
    printed = capsys.readouterr().out
    assert hashlib.sha256(path.read_bytes()).hexdigest() in printed and '"max": 99' in printed
    assert "gâteau" in printed and "4f2a9c1" not in printed

    service.compile(linear(seed=213).model, "native")
    assert main(["inspect", str(build.library), "--server"]) == 0
    assert "commit=4f2a9c1" in capsys.readouterr().out
    assert main(["inspect", str(build.library), "--json", "--server", service.url]) == 0
    found = json.loads(capsys.readouterr().out)
    assert [job["id"] for job in found["jobs"]] == [build.job.id]
    assert found["origin"]["metadata"]["custom_metadata_map"] == {"names": NAMES}


def test_the_profile_names_each_kernels_nodes(built, capsys):
    assert main(["run", str(built[1].library), "--profile", "--dim", "n=50"]) == 0
    _, *rows, total = capsys.readouterr().out.partition("SHARE")[2].splitlines()
    assert {"product, bend", "pick, widen"} <= {row.partition(": ")[2] for row in rows}
    times = [float(row.split()[0]) for row in rows]
    assert times == sorted(times, reverse=True)
    assert sum(times) == pytest.approx(float(total.split()[0]), abs=1e-3)


@pytest.mark.parametrize("suffix", [".onnx", ".so"])
def test_a_session_answers_as_onnx_runtimes_does(built, suffix):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    given = {"sess_options": options, "providers": ["CPUExecutionProvider"]}
    ours = tensorkiln.InferenceSession(str(built[0].with_suffix(suffix)), **given)
    theirs = onnxruntime.InferenceSession(built[0], **given)
    for method in ("get_inputs", "get_outputs"):
        mine, wanted = (
            [(x.name, x.type, x.shape) for x in getattr(s, method)()] for s in (ours, theirs)
        )
        assert mine == wanted
    meta = ours.get_modelmeta()
    assert meta._asdict() == {name: getattr(theirs.get_modelmeta(), name) for name in meta._fields}
    assert ours.get_providers() == theirs.get_providers()
    as_lists = {name: array.tolist() for name, array in FEED.items()}
    for names, feed in (None, FEED), ([], FEED), (["z", "y"], as_lists), (["z"], FEED):
        for got, want in zip(ours.run(names, feed), theirs.run(names, feed), strict=True):
            np.testing.assert_allclose(got, want, 1e-5, 1e-6, strict=True)
    with pytest.raises(tensorkiln.KilnError, match="no output called 'w'"):
        ours.run(["w"], FEED)


def test_callers_of_one_session_do_not_wait_for_each_other(built, tmp_path):
    library = tmp_path / "model.so"
    library.write_bytes(built[1].library.read_bytes())
    session, meeting = tensorkiln.InferenceSession(library), threading.Barrier(4, timeout=30)
    library.unlink()

    class Meeting(dict):
        def __getitem__(self, name):
            meeting.wait()
            return super().__getitem__(name)

    feeds = [FEED | {"x": FEED["x"] * scale} for scale in range(4)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda feed: session.run(["y"], Meeting(feed)), feeds))
    for feed, got in zip(feeds, results, strict=True):
        np.testing.assert_array_equal(got, session.run(["y"], feed))


def test_a_library_of_an_earlier_model_is_refused(service, tmp_path):
    path, layer = tmp_path / "layer.onnx", linear(seed=214)
    save_apart(layer.model, path)
    with pytest.raises(tensorkiln.KilnError, match="No library lies beside"):
        tensorkiln.InferenceSession(path)
    service.compile(path, "native", output=tmp_path / "layer.so")
    (y,) = tensorkiln.InferenceSession(path).run(None, {"x": np.zeros((1, 8), "float32")})
    np.testing.assert_array_equal(y[0], layer.bias)
    save_apart(linear(seed=215).model, path)
    with pytest.raises(tensorkiln.KilnError, match="does not name"):
        tensorkiln.InferenceSession(path)
