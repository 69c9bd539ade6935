"""A tuning record with wrong settings never spoils a build."""

import numpy as np
import pytest

import tensorkiln
from tensorkiln.contract.record_settings import CANDIDATES, REVISION, TRACE, fault_in
from tensorkiln.contract.records import TuningRecord
from tensorkiln.targets import resolve
from tensorkiln_compiler import pipeline
from tensorkiln_compiler.backends.registry import backend_for
from tensorkiln_compiler.frontends.onnx.interpreter import CONVERTERS
from tensorkiln_compiler.schedules.choice import AS_WRITTEN, Option, spaces
from tensorkiln_compiler.tuning import plan
from tensorkiln_compiler.tuning.starting import starting_records
from tensorkiln_compiler.tuning.usable import why_unusable
from tensorkiln_compiler.versions import tuning_toolchain
from tests.compiler.building import compile_ok, legalized, request_for, save_model
from tests.compiler.schedules.cpu.building import choose
from tests.compiler.schedules.cpu.test_candidates import KINDS
from tests.compiler.schedules.cuda.families import COMMON, FAMILIES

TWO_LAYERS = """(T[48, 64] x) => (T[48, 32] y) {
    [first] p = MatMul(x, w)  t = Tanh(p)  [second] y = MatMul(t, v) }"""
GOOD = {"height": 2, "block": 4, "prefetch": False}


def test_the_table_has_the_compilers_candidates_and_revision():
    targets = [resolve(name, []) for name in ("x86-64-v3", "h100", "webgpu", "vulkan")]
    assert {each.source for t in targets for each in backend_for(t).candidates} == {
        *CANDIDATES,
        TRACE,
    }
    assert tuning_toolchain().endswith(REVISION)
    assert {record.fault() for record in starting_records("cuda/sm_90")} == {None}


def assert_usable(kernel, listing, using):
    for option in (option for space in spaces(kernel, backend_for(listing)) for option in space):
        assert option == AS_WRITTEN or why_unusable(kernel, using, option) is None, option


@pytest.mark.parametrize("kind", KINDS)
def test_all_that_a_cpu_candidate_lists_may_be_stored(kind):
    _, x, make, _ = KINDS[kind]
    for target in (resolve(name, []) for name in ("x86-64-v4", "graviton2")):
        for choice in choose(make, [x.shape], target=target)[1]:
            assert_usable(choice.kernel, target, target)


@pytest.mark.parametrize("name", COMMON)
def test_all_that_a_cuda_candidate_lists_suits_a_smaller_card_too(name, tmp_path):
    family = FAMILIES[name]
    build = legalized(save_model(tmp_path, family.text, family.dtype, **family.weights), "h100")
    card = build.request.target
    smaller = card.model_copy(update={"limits": card.limits | {"multiprocessors": 2}})
    for kernel in build.kernels:
        assert_usable(kernel, card, smaller)


def test_a_setting_that_suits_only_other_kernels_is_not_used(tmp_path):
    model = save_model(tmp_path, "(T[64, 6] x) => (T[64, 6] y) { y = Tanh(x) }", "float16")
    build = legalized(model, "h100")
    settings = {"vector": 4, "threads": 128}
    assert fault_in("cuda.elementwise", settings) is None
    for option in (Option("cuda.elementwise", settings), Option("cpu.product", GOOD)):
        assert option.source in why_unusable(build.kernels[0], build.request.target, option)


@pytest.mark.parametrize(
    "change", [{"block": -1}, {"block": True}, {"block": 4.0}, {"height": 10**6}, {"depth": 1}]
)
def test_a_wrong_setting_is_named(change):
    assert repr(*change) in fault_in("cpu.product", GOOD | change)


def record_for(target, kernel, source="cpu.product", seconds=1e-9, **changes):
    return TuningRecord(
        target=target,
        toolchain=tuning_toolchain(),
        device="another",
        kernel=kernel,
        name="dense",
        source=source,
        settings=GOOD | changes,
        seconds=seconds,
        default_seconds=1,
    )


def test_a_service_refuses_such_a_record_and_prunes_by_kernel(service):
    def post(*records):
        body = [record.model_dump(mode="json") for record in records]
        return service._transport.request("POST", "/v1/tuning", json=body).json()

    good = [record_for("llvm/test", kernel) for kernel in "ab"]
    for wrong in (record_for("llvm/test", "c", block=-1), record_for("llvm/test", "c", "cpu.new")):
        with pytest.raises(tensorkiln.KilnError, match="Record 2, of kernel c, cannot be used"):
            post(*good, wrong)
    assert post(*good) == {"records": 2}
    for kernel in "ab":
        pruned = service._transport.request("DELETE", "/v1/tuning", params={"kernel": kernel})
        assert pruned.json() == {"records": 1}


def test_one_that_was_stored_gives_way_to_a_slower_one():
    wrong, slower = record_for("t", "k", block=-1), record_for("t", "k", seconds=1)
    assert (slower.supersedes(wrong), wrong.supersedes(slower)) == (True, False)


@pytest.fixture
def spoiled(tmp_path, request):
    """A model, and a record for each of its two kernels. The second is wrong."""
    # Other weights for each test: a kernel that writes nothing would return the last one's result.
    weights = np.random.default_rng(list(request.node.name.encode())).normal(size=(96, 32))
    model = save_model(tmp_path, TWO_LAYERS, w=(64, 96), v=weights)
    build = legalized(model, "native")
    first, second = (kernel.key for kernel in build.kernels)
    target = build.request.target.key
    return model, [record_for(target, first), record_for(target, second, block=-1)]


def test_a_build_leaves_it_out_and_uses_the_others(spoiled):
    model, records = spoiled
    report = compile_ok(model, records=records)
    assert (report.verification.status, report.tuning.reused) == ("passed", 1)
    (warning,) = [each for each in report.diagnostics if each.code == "tuning_record_unusable"]
    assert "'block' is -1" in warning.message and records[1].kernel in warning.fix


def test_a_build_that_fails_only_with_its_records_is_delivered_without(spoiled, monkeypatch):
    monkeypatch.setattr(plan, "why_unusable", lambda *_: None)
    model, (good, wrong) = spoiled
    request = request_for(model, records=[good, wrong], weights="separate")
    report = pipeline.compile_model(request)
    assert (report.error, report.verification.status, report.tuning.reused) == (None, "passed", 0)
    (warning,) = [each for each in report.diagnostics if each.code == "tuning_records_dropped"]
    assert wrong.kernel in warning.message and good.kernel not in warning.message
    library = request.folder / "model.so"
    assert report.artifact.size == library.stat().st_size
    tensorkiln.load(library, weights=request.folder / "files" / "weights.safetensors")


def test_records_are_not_blamed_for_another_fault(spoiled, monkeypatch):
    monkeypatch.setitem(CONVERTERS, "Tanh", CONVERTERS["Softsign"])
    model, (good, _) = spoiled
    kernel = legalized(model, "native").kernels[0].key
    request = request_for(model, records=[record_for(good.target, kernel)])
    report = pipeline.compile_model(request)
    assert report.error.code == "verification_failed"
    assert {each.code for each in report.diagnostics} == {"verification_failed", "first_wrong_node"}
    assert not (request.folder / "model.so").exists()
