import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import tensorkiln
from tensorkiln.cli import main
from tensorkiln.contract.hardware import Gpu
from tensorkiln.contract.manifest import CudaCode, read_manifest
from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.report import Signature, TensorInfo
from tensorkiln.loading import fit
from tensorkiln.loading.model import Opening
from tensorkiln.loading.tvm_model import TvmModel
from tensorkiln.targets import resolve
from tests.compiler.codegen.models import build, case, hardware, parse

X = np.random.default_rng(0).standard_normal((1, 64, 3, 5), "float32")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sum") / "out"
    return build(folder, case("sum").model, "native", dims={"a": {"min": 2, "max": 8}})


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    """y = x * scale + total, where `scale` is a separate weight and `total` is state."""
    from tvm import relax

    from tensorkiln_compiler.packaging.library import build_library

    x, total, scale = (relax.Var(name, relax.TensorType([2], "float32")) for name in "xts")
    builder = relax.BlockBuilder()
    with builder.function("main", [x, total, scale]):
        builder.emit_func_output([builder.emit(x * scale + total), builder.emit(total + x)])
    x, total, scale, y, following = (
        TensorInfo(name=name, dtype="float32", shape=[2])
        for name in ("x", "total", "scale", "y", "next_total")
    )
    signature = Signature(
        inputs=[x, total], outputs=[y, following], weights=[scale], state={"total": "next_total"}
    )
    path = tmp_path_factory.mktemp("counter") / "model.so"
    module = relax.get_pipeline("default_build")(builder.get())
    examples = {"total": np.float32([100, 200])}
    build_library(module, resolve("x86-64", []), path, signature=signature, examples=examples)
    save_file({"scale": np.float32([2, 3])}, path.with_name("weights.safetensors"))
    return path


@pytest.fixture(params=["c", "tvm"])
def load(request):
    """Libraries for a GPU go through TVM, and so does any other when it is opened like them."""
    return tensorkiln.load if request.param == "c" else lambda x: TvmModel(x, Opening())


def refusal(call, *arguments, **named):
    with pytest.raises(KilnError) as caught:
        call(*arguments, **named)
    return caught.value.problem.code, str(caught.value)


def test_a_buffer_that_pytorch_changes_in_place_is_kept_between_calls(tmp_path):
    import torch

    from tests.compiler.building import compile_ok

    class Running(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.tensor([10.0, 20.0]))

        def forward(self, x):
            return self.total.add_(x) * 2

    torch.export.save(torch.export.export(Running(), (torch.ones(2),)), tmp_path / "model.pt2")
    compile_ok(tmp_path / "model.pt2")
    model, original = tensorkiln.load(next(tmp_path.glob("*/model.so"))), Running()
    for step in np.float32([[1, 2], [3, 4]]):
        np.testing.assert_array_equal(model(step), original(torch.from_numpy(step)))


def test_inputs_go_by_position_or_name(library):
    model = tensorkiln.load(str(library))
    for result in (model(X, 2 * X), model(X, y=2 * X), model.run({"y": X, "x": 2 * X})["z"]):
        np.testing.assert_array_equal(result, X + 2 * X)
    np.testing.assert_array_equal(model(X[..., ::2], X[..., ::2].tolist()), 2 * X[..., ::2])


class Foreign:
    """A tensor of another framework, which only DLPack can read."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_dlpack_tensors_of_any_layout_come_back_as_dlpack(library, load):
    model = load(library)
    misaligned = np.append(np.float32(0), X)[1:].reshape(X.shape)
    for array in (X, misaligned, X.transpose(0, 1, 3, 2)):
        result = model(Foreign(array), array)
        assert not isinstance(result, np.ndarray)
        np.testing.assert_array_equal(np.from_dlpack(model(result, result)), 4 * array)


@pytest.mark.parametrize(
    ("arguments", "named", "words"),
    [
        ([X], {}, "'y' is missing"),
        ([X, X, X], {}, "3 inputs were given"),
        ([X, X], {"x": X}, "both by position and by name"),
        ([X], {"why": X}, "no input called 'why'"),
        ([X, X.astype("float64")], {}, "has the type float64"),
        ([X, X.astype(">f4")], {}, "has the type >f4"),
        ([X, X.astype(object)], {}, "has the type object"),
        ([X, X[0]], {}, "has the shape [64, 3, 5]"),
        ([X, X[:, :8]], {}, "has the shape [1, 8, 3, 5]"),
        ([X, X[..., :4]], {}, "b = 4, but 'x' has b = 5"),
        ([X.repeat(3, 2)] * 2, {}, "a = 9, outside 2 to 8"),
        ([X[:, :, :1]] * 2, {}, "a = 1, outside 2 to 8"),
        ([X[..., :0]] * 2, {}, "b = 0, outside 1 to any"),
        ([X, "text"], {}, "is a str"),
    ],
)
def test_a_wrong_input_is_explained(library, load, arguments, named, words):
    code, message = refusal(load(library), *arguments, **named)
    assert code == "invalid_input" and words in message


def test_state_is_kept_between_calls(counter, load):
    model = load(counter)
    assert [model([1, 1]).tolist() for _ in range(2)] == [[102, 203], [103, 204]]
    assert model.state["total"].tolist() == [102, 202]
    assert load(counter)([0, 0]).tolist() == [100, 200]
    assert model([1, 1], total=[0, 0]).tolist() == [2, 3]
    assert refusal(model, [1], total=[7, 7])[0] == "invalid_input"
    assert refusal(model, np.float32([1]), total=np.float32([7, 7]))[0] == "invalid_input"
    assert model.state["total"].tolist() == [1, 1]
    model.reset()
    assert model([0, 0]).tolist() == [100, 200]


@pytest.mark.parametrize("size", [3, 50], ids=["small", "large"])
def test_an_earlier_result_is_never_overwritten(library, load, size):
    model, x = load(library), np.ones((1, 64, 8, size), "float32")
    results = [model(n * x, x) for n in range(3)] + [model(x[..., :2], x[..., :2]), model(x, -x)]
    model.close()
    assert [np.unique(each).tolist() for each in results] == [[1], [2], [3], [2], [0]]
    assert refusal(model, x, x)[0] == refusal(model.reset)[0] == "model_closed"


def test_outputs_go_into_the_callers_arrays(library, load):
    import torch

    model, given = load(library), {"x": X, "y": X}
    for z in (np.zeros_like(X), torch.zeros(X.shape)):
        assert model.run(given, out={"z": z})["z"] is z
        model(X, 5 * X)
        np.testing.assert_array_equal(z, 2 * X)
    frozen = np.zeros_like(X)
    frozen.flags.writeable = False
    for wrong in (np.zeros(X.shape), np.zeros(3, "float32"), frozen, [0]):
        assert refusal(model.run, given, out={"z": wrong})[0] == "invalid_output"
    assert "no output called 'w'" in refusal(model.run, given, out={"w": X})[1]
    np.testing.assert_array_equal(model(X, X), 2 * X)


def test_bfloat16_goes_in_and_out_through_dlpack(tmp_path, load):
    import torch

    text = "minus (bfloat16[n] x) => (bfloat16[n] y) { y = Neg(x) }"
    model, x = load(build(tmp_path / "out", parse(text), "native")), torch.arange(5).bfloat16()
    assert torch.equal(torch.from_dlpack(model(x)), -x)
    assert model(x).numpy().tolist() == model([0, 1, 2, 3, 4]).tolist() == [0, -1, -2, -3, -4]


def test_a_seed_gives_the_same_numbers_through_both_entries(tmp_path):
    text = "draw (float[6] x) => (float[6] y) { y = RandomUniformLike(x) }"
    path, x, firsts = build(tmp_path / "out", parse(text), "native"), np.ones(6, "float32"), set()
    for seed in (0, 7, -1, 2**70 + 1):
        ours, theirs = tensorkiln.load(path, seed=seed), TvmModel(path, Opening(seed=seed))
        draws = [ours(x).tolist() for _ in range(3)]
        assert draws == [theirs(x).tolist() for _ in range(3)]
        firsts |= {each[0] for each in draws}
    assert len(firsts) == 12


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", 10**6])
def test_a_wrong_number_of_threads(library, threads):
    assert refusal(tensorkiln.load, library, threads=threads)[0] == "invalid_option"


def test_new_weights_need_no_new_library(counter, library, tmp_path):
    np.savez(tmp_path / "other.npz", scale=np.float32([5, 7]))
    model = tensorkiln.load(counter, weights=tmp_path / "other.npz")
    assert model([1, 1], total=[0, 0]).tolist() == [5, 7]
    model.set_weights({"scale": np.float32([0, 1])})
    for wrong in ({}, {"scale": np.float32([1])}, tmp_path / "absent", counter):
        assert refusal(model.set_weights, wrong)[0] == "invalid_weights"
    assert model([1, 1], total=[0, 0]).tolist() == [0, 1]
    assert "holds its own weights" in refusal(tensorkiln.load, library, weights={})[1]


def test_a_library_compiled_again_in_place_is_the_one_that_runs(tmp_path):
    for operator, expected in (("Neg", -4), ("Sqrt", 2)):
        text = f"one (float[1] x) => (float[1] y) {{ y = {operator}(x) }}"
        assert tensorkiln.load(build(tmp_path / "out", parse(text), "native"))([4]) == expected


def test_what_is_no_whole_library_is_refused(library, tmp_path):
    data = library.read_bytes()
    for name, content in {"empty": b"", "text": b"hello", "cut": data[:-2000]}.items():
        (tmp_path / name).write_bytes(content)
    for name in ("empty", "text", "cut", "absent", "."):
        assert refusal(tensorkiln.load, tmp_path / name)[0] == "invalid_library"
    (tmp_path / "newer").write_bytes(data.replace(b'{"format":1', b'{"format":2'))
    assert refusal(tensorkiln.load, tmp_path / "newer")[0] == "library_too_new"


def test_a_library_for_another_cpu_is_explained_not_run(tmp_path):
    # No CPU has both AMD's old XOP and AVX-512.
    for target, words in [
        ("llvm -mcpu=x86-64-v4 -mattr=+xop", "xop, which this CPU"),
        ("graviton3", "is for aarch64 Linux"),
    ]:
        code, message = refusal(tensorkiln.load, build(tmp_path / "out", case("sum").model, target))
        assert code == "cpu_mismatch" and words in message


@pytest.mark.parametrize(
    ("arch", "driver", "ptx", "words"),
    [
        ("sm_80", "12.0", None, None),
        ("sm_87", "12.0", None, "holds code for sm_80, but this GPU (Card) is sm_87"),
        ("sm_87", "12.9", "sm_80", None),
        ("sm_89", "12.0", None, "uses 120000 bytes of shared memory"),
        ("sm_90", "12.9", "sm_80", None),
        ("sm_90", "12.4", "sm_80", "needs a driver for CUDA 12.9"),
        ("sm_80", "11.8", None, "needs a driver for CUDA 12.0"),
        ("sm_90", "13.0", None, "holds code for sm_80, but this GPU (Card) is sm_90"),
        ("sm_75", "13.0", "sm_80", "with the target sm_75"),
        (None, "", None, "none is visible"),
    ],
)
def test_which_gpus_run_a_library(arch, driver, ptx, words):
    code = CudaCode(architectures=["sm_80"], ptx=ptx, driver_cuda="12.0", compiler_cuda="12.9")
    code.shared_bytes = 120000
    sizes = {"multiprocessors": 1, "memory_bytes": 1}
    gpus = [Gpu(name="Card", arch=arch, driver_cuda=driver, **sizes)] if arch else []
    if words:
        assert words in refusal(fit.check_gpu, code, gpus, 0)[1]
    else:
        assert fit.check_gpu(code, gpus, 0) is None


def test_the_run_command(library, tmp_path, capsys):
    np.savez(tmp_path / "in.npz", x=X, y=X)
    files = ["--inputs", str(tmp_path / "in.npz"), "-o", str(tmp_path / "out.npz")]
    assert main(["run", str(library), *files]) == 0
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["z"], 2 * X)
    assert main(["run", str(library), "--dim", "a=7", "--dim", "b=2", "--repeat", "2"]) == 0
    assert "z: float32 [1, 64, 7, 2]" in capsys.readouterr().out
    assert main(["run", str(library), "-o", str(tmp_path / "absent/out.npz")]) == 2
    assert main(["run", str(library), "--dim", "c=7"]) == 2
    assert "symbols: a, b" in capsys.readouterr().err


def test_the_run_command_draws_new_numbers_unless_it_has_a_seed(tmp_path, capsys):
    from tests.compiler.building import compile_ok, save_model

    model = save_model(tmp_path, "(T[6] x) => (T[6] y) { y = RandomUniformLike(x) }")
    compile_ok(model)
    command, printed = ["run", str(next(tmp_path.glob("*/model.so")))], []
    for flags in (["--seed", "7"], ["--seed", "7"], ["--seed", "8"], [], []):
        assert main(command + flags) == 0
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1] and len(set(printed)) == 4


def test_the_inspect_command(library, capsys):
    assert main(["inspect", str(library)]) == 0
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("x: float32 [1, 64, a, b]", "a: 2 to 8", "can run it"))
    assert main(["inspect", "--json", str(library)]) == 0
    target = json.loads(capsys.readouterr().out)["target"]
    assert target["key"] == read_manifest(library).target.key == resolve("native", [hardware()]).key
