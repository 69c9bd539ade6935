"""A bundle proves its library on the host: through `tensorkiln verify`, and from C alone."""

import hashlib
import io
import json
import subprocess
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import torch

from tensorkiln.cli import main
from tensorkiln.contract.check_file import Role, pack, unpack
from tensorkiln.contract.host_check import HostCheck
from tensorkiln.contract.problem import KilnError
from tests.compiler.frontends.models import save_onnx, save_program
from tests.servers import program
from tests.tiny_models import linear

LAYER = linear(seed=211, rows="batch")


def bundle_of(service, folder, model, spec="native", **options):
    job = service.compile(model, spec, **options).job
    data = service.http.get(f"/v1/jobs/{job.id}/bundle").content
    (folder / "bundle.zip").write_bytes(data)
    zipfile.ZipFile(io.BytesIO(data)).extractall(folder / "bundle")
    return job, folder / "bundle"


def rewrite(bundle, name, data):
    """As if the build itself had been faulty: the manifest lists the changed file."""
    (bundle / name).write_bytes(data)
    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["files"][name] = f"sha256:{hashlib.sha256(data).hexdigest()}"
    (bundle / "manifest.json").write_text(json.dumps(manifest))


def plant_fault(bundle):
    library, right = (bundle / "model.so").read_bytes(), LAYER.bias[3]
    assert right.tobytes() in library
    rewrite(bundle, "model.so", library.replace(right.tobytes(), (right + 0.05).tobytes()))


def run_in_c(bundle, compiler="cc", *runner):
    checks = [] if runner else ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    if not (bundle / "example").exists():
        build = [compiler, *checks, "example.c", "-o", "example", "./model.so"]
        subprocess.run(build, cwd=bundle, check=True)
    return subprocess.run([*runner, "./example"], cwd=bundle, capture_output=True, text=True)


def verdicts(bundle):
    in_c = run_in_c(bundle)
    assert "Sanitizer" not in in_c.stderr and "runtime error" not in in_c.stderr
    assert ("matches the original" in in_c.stderr) == (in_c.returncode == 0), in_c.stderr
    return main(["verify", str(bundle)]), in_c.returncode


def test_a_right_library_passes_and_a_faulty_one_fails(service, tmp_path, capsys):
    _, bundle = bundle_of(service, tmp_path, LAYER.model)
    assert main(["verify", str(tmp_path / "bundle.zip")]) == 0
    assert "ms a call" in capsys.readouterr().out and verdicts(bundle) == (0, 0)
    plant_fault(bundle)
    assert verdicts(bundle) == (1, 1) and "'y' differs in" in capsys.readouterr().out


def test_an_aarch64_bundle_is_checked_under_qemu(service, tmp_path):
    _, bundle = bundle_of(service, tmp_path, LAYER.model, "graviton2")
    compiler = program("aarch64-linux-gnu-gcc", "gcc-aarch64-linux-gnu")
    qemu = program("qemu-aarch64", "qemu-user"), "-L", "/usr/aarch64-linux-gnu"
    assert "matches the original" in run_in_c(bundle, compiler, *qemu).stderr
    plant_fault(bundle)
    failed = run_in_c(bundle, compiler, *qemu)
    assert failed.returncode == 1 and "y differs in" in failed.stderr


class Noisy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(40, 40)
        self.register_buffer("total", torch.ones(40))

    def forward(self, x):
        self.total += x.sum(0)
        y = self.layer(x) + torch.rand_like(x)
        return y.half() * 1e-5, y.bfloat16(), y.double().log(), y.argmax(1), y > 0, y.sum()


def test_state_random_numbers_and_each_type_are_checked_alike_in_both(service, tmp_path):
    model = save_program(tmp_path, Noisy(), torch.randn(3, 40))
    _, bundle = bundle_of(service, tmp_path, model, {"target": "native", "weights": "separate"})
    assert verdicts(bundle) == (0, 0)
    key, entries = unpack((bundle / "check.bin").read_bytes())
    assert {each.role for each in entries} == set(Role)
    for place, each in enumerate(entries):
        if each.role in (Role.OUTPUT, Role.NEXT_STATE):
            wrong = ~each.array if each.array.dtype.kind in "bi" else each.array * 2
            changed = [
                *entries[:place],
                replace(each, array=np.asarray(wrong)),
                *entries[place + 1 :],
            ]
            rewrite(bundle, "check.bin", b"".join(pack(key, changed)))
            assert verdicts(bundle) == (1, 1), each.name
    rewrite(bundle, "check.bin", b"".join(pack(key + 2, entries)))
    assert verdicts(bundle) == (1, 1)


def test_a_small_error_in_every_value_fails_too(service, tmp_path):
    _, bundle = bundle_of(service, tmp_path, LAYER.model)
    key, (x, y) = unpack((bundle / "check.bin").read_bytes())
    for share, status in (0.5, 0), (6, 1):
        moved = replace(y, array=y.array * np.float32(1 + share * y.limit))
        rewrite(bundle, "check.bin", b"".join(pack(key, [x, moved])))
        assert verdicts(bundle) == (status, status)


def test_an_optional_input(service, tmp_path):
    text = """(float[3] x, optional(float[3]) more) => (float y) {
        has = OptionalHasElement(more)  f = Cast <to = 1> (has)  y = Add(x, f)
    }"""
    assert verdicts(bundle_of(service, tmp_path, save_onnx(tmp_path, text))[1]) == (0, 0)


def test_the_users_own_inputs_stay_out_of_the_bundle(service, tmp_path):
    secret = np.arange(8, dtype="float32")[None] + 0.123
    _, bundle = bundle_of(service, tmp_path, linear(seed=212).model, inputs={"x": secret})
    assert secret.tobytes() not in (tmp_path / "bundle.zip").read_bytes()
    assert verdicts(bundle) == (0, 0)


def test_what_cannot_be_checked_is_refused(service, tmp_path, capsys):
    def refusal(path):
        assert main(["verify", str(path)]) == 2
        return " ".join(capsys.readouterr().err.split())

    _, bundle = bundle_of(service, tmp_path, LAYER.model)
    assert "cannot be unpacked" in refusal(bundle / "model.so")
    assert "no readable manifest" in refusal(tmp_path)
    whole = (bundle / "check.bin").read_bytes()
    for length in (0, 30, 100, len(whole) - 8):
        rewrite(bundle, "check.bin", whole[:length])
        assert "cannot be read" in refusal(bundle) and "damaged" in run_in_c(bundle).stderr
    (bundle / "check.bin").write_bytes(whole)
    assert "does not have the digest" in refusal(bundle)
    bundle_of(service, tmp_path, LAYER.model, {"target": "native", "verify": "off"})
    assert "nothing_to_check" in refusal(tmp_path / "bundle.zip")


def test_the_outcome_is_attached_only_if_asked(service, tmp_path, monkeypatch, capsys):
    job, bundle = bundle_of(service, tmp_path, LAYER.model)
    monkeypatch.setenv("TENSORKILN_SERVER", service.url)
    assert main(["verify", str(bundle)]) == 0 and not service.checks(job)
    assert main(["verify", str(bundle), "--server"]) == 0
    capsys.readouterr()
    assert main(["verify", str(bundle), "--json", "--server", service.url]) == 0
    printed, (kept,) = json.loads(capsys.readouterr().out), service.checks(job)
    assert kept.passed and (kept.host, kept.median_ms) == (printed["host"], printed["median_ms"])

    other = HostCheck(**printed | {"library": f"sha256:{'0' * 64}"})
    with pytest.raises(KilnError, match="not the one that was checked"):
        service.attach_check(job, other)
    for number in range(101):
        service.attach_check(job, HostCheck(**printed | {"host": f"host-{number}"}))
    assert [each.host for each in service.checks(job)] == [f"host-{n}" for n in range(100, 0, -1)]
    service.delete(job)
