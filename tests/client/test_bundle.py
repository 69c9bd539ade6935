"""What a user downloads works without TensorKiln, and can be built again to the byte."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import tensorkiln
from tensorkiln.contract.problem import KilnError
from tensorkiln.contract.report import Report
from tensorkiln.targets.wheels import wheel_files
from tests.client.bundles import PYTHON_EXAMPLE, run_example
from tests.compiler.building import compile_ok, save_model
from tests.compiler.codegen.models import Case, build, case, parse
from tests.servers import program

PRODUCT = "product (float[48, 40] x, float[40, 56] w) => (float[48, 56] y) { y = MatMul(x, w) }"
LIBRARY_ID = rb'(?<=library\\":\\")\w{32}'  # As the header of a weights file holds it.


def succeed(service, model, **spec):
    job = service.wait(service.submit(model.SerializeToString(), {"target": "native", **spec}))
    assert job.status == "succeeded", job.error
    return job


@pytest.fixture(scope="module")
def bundle(service, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    job = succeed(service, case("cnn").model, weights="separate")
    (folder / "bundle.zip").write_bytes(service.http.get(f"/v1/jobs/{job.id}/bundle").content)
    zipfile.ZipFile(folder / "bundle.zip").extractall(folder)
    return folder


def check_example(printed):
    (expected,) = Case(case("cnn").model, [np.zeros((1, 3, 16, 16), "float32")]).expected()
    assert printed.startswith("scores [1, 10]")
    np.testing.assert_allclose(np.float32(printed.split()[-4:]), expected[0, :4], rtol=1e-4)


def test_the_manifest_describes_the_files(bundle):
    manifest = json.loads((bundle / "manifest.json").read_text())
    assert set(manifest["files"]) >= {"model.so", "weights.safetensors"}
    for name, digest in manifest["files"].items():
        assert digest == f"sha256:{hashlib.sha256((bundle / name).read_bytes()).hexdigest()}"
    report = Report.model_validate_json((bundle / "report.json").read_text())
    assert (manifest["needs"], manifest["toolchain"]) == (report.artifact.needs, report.toolchain)
    assert manifest["signature"]["inputs"][0]["shape"] == [1, 3, 16, 16]


def test_load_finds_the_weights_beside_the_library(bundle):
    model = tensorkiln.load(bundle / "model.so")
    case("cnn").check([model(*case("cnn").inputs)])


def test_the_python_example_needs_only_tvm(bundle):
    check_example(run_example(bundle))


def with_weights(bundle, folder, change):
    weights = shutil.copytree(bundle, folder / "copy") / "weights.safetensors"
    weights.write_bytes(change(weights.read_bytes()))
    return weights.parent


def check_refuses(command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "") and "for another library" in done.stderr


@pytest.mark.parametrize(
    "change",
    [lambda data: re.sub(LIBRARY_ID, b"0" * 32, data), lambda data: data[:-8] + b"damaged."],
    ids=["foreign", "damaged"],
)
def test_the_python_example_refuses_wrong_weights(bundle, tmp_path, change):
    check_refuses(PYTHON_EXAMPLE, with_weights(bundle, tmp_path, change))


@pytest.mark.parametrize("place", [1, 2], ids=["cc", "cmake"])
def test_the_c_example_builds_as_its_readme_says_and_needs_no_tvm(bundle, tmp_path, place):
    program("cmake", "cmake")
    commands = re.findall(r"```sh\n(.*?)```", (bundle / "README.md").read_text(), re.DOTALL)[place]
    copy = shutil.copytree(bundle, tmp_path / "own")
    printed = subprocess.check_output(["sh", "-ec", commands], cwd=copy, text=True)
    check_example(printed.splitlines()[-1])
    built = commands.split()[-1]
    assert not re.search(
        "tvm|c\\+\\+|gcc", subprocess.check_output(["ldd", built], cwd=copy, text=True)
    )
    weights = copy / "weights.safetensors"
    weights.write_bytes(re.sub(LIBRARY_ID, b"0" * 32, weights.read_bytes()))
    check_refuses([built], copy)


@pytest.mark.parametrize("language", [["-xc", "-std=c99"], ["-xc++", "-std=c++11"]])
def test_the_header_and_the_example_compile_without_warnings(bundle, language):
    options = ["-fsyntax-only", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]
    source = "example.c" if "-xc" in language else "tensorkiln.h"
    for dlpack in ([], [f"-isystem{wheel_files('tvm_ffi/include')[0]}"]):
        subprocess.run(["gcc", *options, *language, *dlpack, source], cwd=bundle, check=True)


def test_the_cpp_example_builds_as_its_readme_says_against_the_runtime_alone(bundle, tmp_path):
    program("c++", "g++")
    commands = re.findall(r"```sh\n(.*?)```", (bundle / "README.md").read_text(), re.DOTALL)[-1]
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    check_example(
        subprocess.check_output(["sh", "-ec", commands], cwd=bundle, env=environment, text=True)
    )
    linked = subprocess.check_output(["ldd", bundle / "example"], text=True)
    assert (
        "libtvm_runtime" in linked
        and "compiler" not in linked
        and "python" not in re.sub(r"=>.*", "", linked)
    )
    copy = with_weights(bundle, tmp_path, lambda data: re.sub(LIBRARY_ID, b"0" * 32, data))
    check_refuses(["./example"], copy)


@pytest.mark.parametrize("target", ["native", "h100"])
def test_another_process_in_another_folder_builds_the_same_bytes(service, tmp_path, target):
    job = succeed(
        service, case("decoder").model, target=target, tuning={"mode": "off"}, verify="off"
    )
    here = build(tmp_path / "out", case("decoder").model, target)
    assert service.report(job).artifact.sha256 == hashlib.sha256(here.read_bytes()).hexdigest()


def test_sizes_that_kernels_take_as_scalars_keep_the_bytes_the_same(tmp_path):
    layers = " ".join(f"v{n + 1} = Conv <strides = [2, 2]> (r{n}, w) r{n + 1} = Relu(v{n + 1})"
                      for n in range(5))  # fmt: skip
    model = save_model(tmp_path, f"(T[1, 4, h, b] r0) => (T[] r5) {{ {layers} }}", w=(4, 4, 2, 2))
    assert len({compile_ok(model, verify="off").artifact.sha256 for _ in range(3)}) == 1


def test_a_job_can_repeat_an_earlier_one_whatever_the_store_has_learned(service):
    model = parse(PRODUCT)
    untuned = succeed(service, model)
    tuned = succeed(service, model, tuning={"trials": 3})
    records = service.http.get(f"/v1/jobs/{tuned.id}/report").json()["tuning"]["records"]
    assert len(records) == 1
    service.http.delete("/v1/tuning", params={"target": records[0]["target"]}).raise_for_status()
    for earlier, reused in ((tuned, 1), (untuned, 0)):
        again = service.report(succeed(service, model, tuning={"records_from": earlier.id}))
        assert again.artifact.sha256 == service.report(earlier).artifact.sha256
        assert (again.tuning.reused, again.tuning.trials) == (reused, 0)

    other = succeed(service, case("sum").model, tuning={"records_from": tuned.id})
    assert "records_not_applied" in [each.code for each in service.report(other).diagnostics]
    with pytest.raises(KilnError, match="no succeeded job"):
        succeed(service, model, tuning={"records_from": "0" * 24})
