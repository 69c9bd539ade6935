import re
import sys
import zipfile
from importlib import metadata

from tests.servers import program
from tests.tiny_models import unsupported
from tests.workspace import REPOSITORY, Workspace


def test_the_makefile(service, tmp_path):
    Workspace(tmp_path, service, "make").check_rebuilds(["make"], "build/model.so")


def test_the_makefile_with_several_targets_builds_once_and_restores_a_library(service, tmp_path):
    user = Workspace(tmp_path, service, "make")
    (tmp_path / "spec.yaml").write_text("targets: [native, x86-64]")
    user.run("make")
    user.run("make", "--question")
    (tmp_path / "build/x86-64/model.so").unlink()
    user.run("make")
    for target in ("native", "x86-64"):
        user.check_library(f"build/{target}/model.so")


def test_the_cmake_function(service, tmp_path):
    user, cmake = Workspace(tmp_path / "a folder", service, "cmake"), program("cmake", "cmake")
    user.run(cmake, "-B", "build")
    user.check_rebuilds([cmake, "--build", "build"], "build/model.so")


def test_the_workflow_passes_actionlint_and_its_command_runs(service, tmp_path):
    user = Workspace(tmp_path, service, "github")
    user.run(program("actionlint", "conda-forge's actionlint"), "compile-model.yml")
    (tmp_path / "spec.yaml").write_text("target: native")
    script = re.search(
        r"run: \|\n(.*?)\n +- uses", (tmp_path / "compile-model.yml").read_text(), re.S
    )
    user.run("bash", "-ec", script[1])
    user.check_library("out/model.so")


def test_one_curl_command_writes_the_library_or_fails(service, tmp_path):
    user = Workspace(tmp_path, service)
    curl = ["curl", "-fsS", "-F", "model=@model.onnx", "-F", "target=native"]
    user.run(*curl, "-o", "good.so", f"{service.url}/v1/compile")
    user.check_library("good.so")
    (tmp_path / "model.onnx").write_bytes(unsupported())
    user.run(*curl, "-o", "bad.so", f"{service.url}/v1/compile", succeeds=False)
    assert not (tmp_path / "bad.so").exists()


def test_the_client_distribution_needs_only_what_it_names(service, tmp_path):
    user, site = Workspace(tmp_path, service), tmp_path / "site"
    build = ["-m", "build", "--wheel", "--no-isolation", "--outdir", "."]
    user.run(sys.executable, *build, str(REPOSITORY / "client"))
    zipfile.ZipFile(next(tmp_path.glob("tensorkiln_client-*.whl"))).extractall(site)
    needed = list(metadata.Distribution.at(next(site.glob("*.dist-info"))).requires)
    for requirement in needed:
        if ";" not in requirement:
            installed = metadata.distribution(re.match(r"[\w.-]+", requirement)[0])
            needed += installed.requires or []
            for top in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
                if not (site / top).exists():
                    (site / top).symlink_to(installed.locate_file(top))
    user.variables["PYTHONPATH"] = str(site)
    (tmp_path / "spec.yaml").write_text("target: native")
    command = [sys.executable, "-S", "-m", "tensorkiln", "compile", "model.onnx", "--json"]
    user.run(*command, "--spec", "spec.yaml")
    user.check_library("model.so")
    del user.variables["TENSORKILN_SERVER"]
    assert "server_needed" in user.run(*command, "--target", "native", succeeds=False)
