"""A plugin that runs the front ends' tests for other targets, in place of the CPU and CUDA.

pytest -p tests.other_targets --targets opencl,vulkan tests/compiler/frontends
"""


def pytest_addoption(parser):
    parser.addoption("--targets", required=True, type=lambda text: text.split(","))


def pytest_configure(config):
    from tests.compiler.frontends.models import TARGETS

    TARGETS[:] = config.getoption("targets")


def pytest_collection_modifyitems(config, items):
    def target_of(item):
        return getattr(getattr(item, "callspec", None), "params", {}).get("target")

    items[:] = [each for each in items if target_of(each) in config.getoption("targets")]
