"""A target is checked before its model is uploaded."""

import pytest

from tensorkiln import KilnError, embedded_service
from tensorkiln.targets.probe import probe


def test_a_new_service_answers_for_its_worker_and_gets_no_model_for_a_bad_target(tmp_path):
    with embedded_service(data_dir=tmp_path) as client:
        # With no worker, this name stands for x86-64-v2.
        answer = client.http.post("/v1/targets/resolve", json={"target": "llvm"})
        assert answer.json()["resolved"]["num-cores"] == probe().cpu.cores
        sent = []
        with pytest.raises(KilnError, match="apt install") as caught:
            client.submit(b"a model", "gfx1201", on_upload=lambda *bytes_: sent.append(bytes_))
    assert caught.value.problem.code == "toolchain_missing" and not sent
