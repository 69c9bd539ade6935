"""Every starting record names a kernel of a benchmark model, and suits it.

A record whose key no kernel has is ignored in silence, and users' first builds just get slower.
"""

from dataclasses import replace

import pytest

from benchmarks.gpu.workloads import TABLE, TEXT_INPUTS
from tensorkiln.targets import resolve
from tensorkiln_compiler.backends.registry import backend_for
from tensorkiln_compiler.schedules.choice import Option, spaces
from tensorkiln_compiler.tuning.starting import starting_records
from tensorkiln_compiler.tuning.usable import why_unusable
from tensorkiln_compiler.versions import tuning_toolchain
from tests.compiler.building import legalized
from tests.compiler.starting_records.stand_ins import export

TARGET = resolve("h100", [])
RECORDS = starting_records(TARGET.key)


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    """By key, as a build has them with and without vendor libraries."""
    found = {}
    for workload in TABLE:
        path = tmp_path_factory.mktemp(workload.name) / "model.pt2"
        export(workload, path)
        shapes = {name: ["batch", "length"] for name in TEXT_INPUTS if workload.symbolic}
        for kernel in legalized(path, "h100", shapes=shapes, dims=workload.dims).kernels:
            found |= {each.key: each for each in (kernel, replace(kernel, libraries=True))}
        path.unlink()
    return found


def fault_of(record, kernel):
    if (record.target, record.toolchain) != (TARGET.key, tuning_toolchain()):
        return "it is for another target or toolchain"
    if kernel is None:
        return "no kernel has its key"
    if kernel.libraries and not any(s[0].is_vendor for s in spaces(kernel, backend_for(TARGET))):
        return "no vendor library takes its kernel, so no build asks for this key"
    return why_unusable(kernel, TARGET, Option(record.source, record.settings))


# One test, so that parallel runs do not each export the models.
def test_every_starting_record_suits_a_kernel_of_the_benchmark(kernels):
    assert RECORDS
    faults = [
        f"{record.name} ({record.kernel}): {fault}"
        for record in RECORDS
        if (fault := fault_of(record, kernels.get(record.kernel)))
    ]
    advice = (
        "If a kernel does the same work under a new key, give its record that key. Otherwise tune "
        "it again with `python -m benchmarks.gpu --save-records`, or delete the record."
    )
    assert not faults, "\n".join([*faults, advice])
