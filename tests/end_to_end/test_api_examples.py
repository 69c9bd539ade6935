"""The commands on /docs, pasted into a shell."""

import html
import re

import numpy as np

from tensorkiln_service.app import openapi_document
from tests.servers import Api
from tests.workspace import Workspace

TOKEN = "an-admin-token-for-tests"
BY_WORKERS = "register_worker claim_job fetch_file look_up_records heartbeat store_result"
BY_WORKERS += " finish_job remove_worker"


def commands(client):
    found = re.findall(r'id="try-?(\w*)">(.*?)</pre>', client.http.get("/docs").text, re.S)
    return {name: html.unescape(command) for name, command in found}


def test_each_operation_has_a_command_that_works(service, tmp_path):
    user, shown = Workspace(tmp_path, service), commands(service)
    paths = openapi_document()["paths"].values()
    assert shown.keys() == {"", *(each["operationId"] for path in paths for each in path.values())}
    user.run("bash", "-euo", "pipefail", "-c", shown.pop(""))
    user.check_library("model.so")

    np.savez(tmp_path / "x.npz", x=np.ones((1, 8)))
    samples = dict.fromkeys(("inputs", "calibration"), tmp_path / "x.npz")
    given = service.submit(user.layer.model, "native", **samples)
    first = [f"get_{kind}" for kind in samples]
    last = ["list_records", "import_records", "delete_job"]
    middle = [name for name in shown if name not in (*first, *last, *BY_WORKERS.split())]
    assert middle[0] == "submit_job"
    script = [f"JOB={given.id}", *(shown[name] for name in (*first, *middle, *last))]
    user.run("bash", "-euo", "pipefail", "-c", "\n".join(script))
    for kind, path in samples.items():
        assert (tmp_path / f"{kind}-{given.id}.npz").read_bytes() == path.read_bytes()


def test_the_workers_commands_work_with_a_token(tmp_path):
    with Api(tmp_path / "data", admin_token=TOKEN) as api:
        user, shown = Workspace(tmp_path, api), commands(api.client)
        user.variables["TENSORKILN_TOKEN"] = TOKEN
        (tmp_path / "model.so").write_text("a library")
        script = [shown[name] for name in ("submit_job", *BY_WORKERS.split())]
        user.run("bash", "-euo", "pipefail", "-c", "\n".join(script))
        assert (tmp_path / "given.onnx").read_bytes() == user.layer.model
        assert api.client.jobs()[0].attempts == 1 and not api.client.workers()


def test_the_target_is_described():
    document = openapi_document()
    form = document["paths"]["/v1/jobs"]["post"]["requestBody"]["content"]["multipart/form-data"]
    for schema in (form["schema"], document["components"]["schemas"]["Spec"]):
        assert "`native`" in schema["properties"]["target"]["description"]
