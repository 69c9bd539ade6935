"""Builds in this process, for the benchmarks that have no need of the service."""

from tensorkiln_compiler.pipeline import compile_model  # isort: skip  It chooses how TVM loads.

from tensorkiln.contract.spec import Spec
from tensorkiln.targets import resolve
from tensorkiln.targets.probe import probe
from tensorkiln_compiler.request import Request


def build_here(source, folder, target="native", inputs=None, calibration=None, **spec):
    """Gives the report. The library is model.so in the folder."""
    hardware = probe()
    report = compile_model(
        Request(
            model=source,
            model_name=source.name,
            spec=Spec(target=target, **spec),
            target=resolve(target, [hardware]),
            hardware=hardware,
            folder=folder,
            inputs=inputs,
            calibration=calibration,
        )
    )
    if report.error:
        raise SystemExit(f"{source} was not built: {report.error.detail}")
    return report
