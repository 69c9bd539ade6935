"""What an installation asks of the environment that it goes into."""

import tomllib
from collections import defaultdict
from importlib import metadata

from packaging.requirements import Requirement

from tests.workspace import REPOSITORY


def dependencies(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())["project"]["dependencies"]


def test_each_has_a_lower_bound_and_the_clients_are_the_same():
    for text in dependencies(REPOSITORY):
        assert {each.operator for each in Requirement(text).specifier} & {">=", "=="}, text
    assert set(dependencies(REPOSITORY / "client")) <= set(dependencies(REPOSITORY))


def test_none_installs_into_the_folder_of_a_distribution_with_another_name():
    """As xgboost-cpu does, over a user's xgboost."""
    packages = defaultdict(set)
    for package, distributions in metadata.packages_distributions().items():
        for name in distributions:
            packages[name.lower().replace("_", "-")].add(package.replace("_", "-"))
    for name in (Requirement(text).name for text in dependencies(REPOSITORY)):
        variants = {package for package in packages[name] if name.startswith(f"{package}-")}
        assert variants <= {"nvidia"}, name  # A folder that NVIDIA's packages share on purpose.
