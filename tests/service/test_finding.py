"""Finding jobs and tuning records, and what a job pays for the records of others."""

import json

import pytest
from alembic import command
from alembic.config import Config
from sqlalchemy import update

from tensorkiln_service import migrations
from tensorkiln_service.database import Database
from tensorkiln_service.settings import Settings
from tensorkiln_service.tables import RecordRow
from tests.service.driver import H100, record


def submit(api, name, target, **labels):
    form = {"target": target, "label": [f"{key}={value}" for key, value in labels.items()]}
    return api.ok("POST", "/v1/jobs", files={"model": (name, b"model")}, data=form)["id"]


def test_jobs_are_found_as_people_type(database, api):
    street = submit(api, "Stra\u00dfe-\u00c9t\u00e9.onnx", "rtx-4090", team="Vision")
    other = submit(api, "100%_h100.onnx", "h100", team="speech")
    for query, wanted in [
        ({"name": "STRASSE-e\u0301t\u00c9"}, [street]),
        ({"name": "%_"}, [other]),
        ({"name": "vision"}, []),
        ({"search": "  team = vision "}, [street]),
        ({"search": "TEAM=spe"}, [other]),
        ({"search": "isio \u00e9t\u00e9"}, [street]),
        ({"search": "team"}, [other, street]),
        ({"search": street.upper()}, [street]),
        ({"search": f"https://kiln.example/jobs/{other}"}, [other]),
        ({"target": "NVIDIA GeForce RTX 4090"}, [street]),
        ({"target": "sm_90"}, [other]),
    ]:
        assert [job["id"] for job in api.ok("GET", "/v1/jobs", params=query)] == wanted, query


def test_records_are_found_by_model_shapes_and_job(database, api):
    api.join("gpu", H100)
    api.put_records(record(kernel="k1"), record(kernel="unrelated"))
    job = api.submit(tuning={"seconds": 9})
    lease = api.claim(job, "gpu", "tune")
    api.beat(lease, records=[record(kernel="k2", model="\u00c9t\u00e9.onnx", shapes="int8[7, 9]")])
    api.succeed(lease)

    def found(**query):
        listed = api.ok("GET", "/v1/tuning/origins", params=query)
        return [(each["kernel"], each["job"]) for each in listed]

    assert found(search="\u00e9T\u00c9") == found(search="[7, 9]") == [("k2", job["id"])]
    assert found(job=job["id"]) == [("k1", None), ("k2", job["id"])]
    assert api.ok("DELETE", "/v1/tuning", params={"job": job["id"]}) == {"records": 2}
    assert found() == [("unrelated", None)]


def test_more_records_than_a_batch_are_shared_and_pruned(database, api):
    kernels = [f"k{n}" for n in range(1100)]
    api.put_records(*(record(kernel=kernel) for kernel in kernels))
    assert api.ok("POST", "/v1/tuning/share") == api.ok("DELETE", "/v1/tuning") == {"records": 1100}
    api.join()
    assert len(api.look_up(api.claim(api.submit()), *kernels)) == 1100


@pytest.mark.parametrize("in_redis", [False, True])
def test_a_job_and_a_cache_hit_read_no_record_of_another_kernel(start, in_redis, request):
    api = start(**{"tuning_url": request.getfixturevalue("redis_server").url} if in_redis else {})
    api.join()
    api.put_records(record(), record(kernel="other"))
    with api.service.database.write() as session:  # Reading this one would now raise.
        session.execute(update(RecordRow).where(RecordRow.kernel == "other").values(record={}))
    lease = api.claim(api.submit())
    assert api.look_up(lease) == [record()]
    api.succeed(lease)
    assert api.submit()["cached"]


def test_records_from_before_the_search_are_found(database, start, tmp_path):
    config, old = Config(), Database(Settings(data_dir=tmp_path))
    config.set_main_option("script_location", next(iter(migrations.__path__)))
    with old.write() as session:
        config.attributes["connection"] = connection = session.connection()
        command.upgrade(config, "0003")
        for number in range(5003):
            document = json.dumps(record(kernel=f"k{number}", name=f"Name{number}-").model_dump())
            key = f"'default', 'cuda/sm_90', 't1', 'k{number}', '{H100.name}'"
            connection.exec_driver_sql(f"INSERT INTO records VALUES ({key}, '{document}', 0)")
    old.engine.dispose()
    api = start()
    for number in (0, 999):  # The first in the table's order, and the last.
        (found,) = api.ok("GET", "/v1/tuning", params={"search": f"name{number}-"})
        assert found["kernel"] == f"k{number}"


def test_a_queued_job_says_what_it_waits_for(start):
    api = start(lease_seconds=600)
    first, second, twin = api.submit(b"first"), api.submit(b"second"), api.submit(b"second")
    assert "TENSORKILN_SERVER" in first["waiting"]["fix"] and "No worker" in first["waits_for"]
    api.join(state="starting")
    assert api.job(first)["waits_for"] == "Its worker is starting."
    api.join()
    api.claim(first)
    assert api.ok("GET", "/v1/workers")[0]["busy_lanes"] == ["build"]
    assert api.job(second)["waits_for"] == "The build lane is busy on cpu."
    assert "identical" in api.job(twin)["waits_for"] and api.job(first)["waits_for"] is None
