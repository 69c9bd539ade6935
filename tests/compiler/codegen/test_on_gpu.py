import numpy as np
import pytest

import tensorkiln
from tensorkiln.contract.problem import KilnError
from tensorkiln.targets import resolve
from tests.compiler.codegen.models import WEIGHTS, build, case, hardware
from tests.compiler.codegen.source_kernels import scale_function

pytestmark = pytest.mark.gpu


def run(folder, name, target):
    model = tensorkiln.load(build(folder / "out", case(name).model, target))
    for _ in range(3):  # The warm-up, and two replays of the CUDA graph.
        inputs = dict(zip((each.name for each in model.inputs), case(name).inputs, strict=True))
        case(name).check(model.run(inputs).values())
    return model


def needs_fatbin():
    if "nvfatbin-13" not in hardware().tools:
        pytest.skip("needs nvidia-nvfatbin")


@pytest.mark.parametrize("name", WEIGHTS)
def test_the_workers_own_card(tmp_path, name):
    run(tmp_path, name, "cuda")


def test_a_library_for_several_architectures(tmp_path):
    needs_fatbin()
    run(tmp_path, "cnn", f"sm_75,{hardware().gpus[0].arch},sm_120")


def test_an_older_cards_library_runs_through_its_ptx(tmp_path):
    needs_fatbin()
    run(tmp_path, "cnn", "t4")


def test_a_newer_cards_library_is_refused(tmp_path):
    with pytest.raises(KilnError, match="holds code for sm_121"):
        run(tmp_path, "sum", {"kind": "cuda", "arch": "sm_121", "host": "native"})


def test_torch_tensors_stay_on_the_gpu(tmp_path):
    torch = pytest.importorskip("torch")
    x = torch.randn(1, 64, 3, 5, device="cuda")
    result = torch.from_dlpack(run(tmp_path, "sum", "cuda")(x, y=x))
    assert result.is_cuda and torch.equal(result, x + x)


def test_a_source_kernel_with_a_tensor_map_and_a_cluster(tmp_path):
    import tvm

    from tensorkiln_compiler.packaging.library import build_kernel

    if hardware().gpus[0].arch != "sm_90":
        pytest.skip("needs a Hopper GPU")
    build_kernel(scale_function(), resolve("cuda", [hardware()]), tmp_path / "scale.so")
    x = np.random.default_rng(0).standard_normal((21, 16), "float32")
    tensors = [tvm.runtime.tensor(array, tvm.cuda()) for array in (x, np.zeros_like(x))]
    tvm.runtime.load_module(str(tmp_path / "scale.so"))["main"](*tensors)
    np.testing.assert_array_equal(tensors[1].numpy(), 1.5 * x)
