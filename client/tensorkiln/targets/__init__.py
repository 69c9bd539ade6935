"""Names of targets, what they stand for, and which hardware runs them. This loads no TVM."""

from tensorkiln.targets.fleet import TargetEntry, can_run, catalogue, device_name
from tensorkiln.targets.resolution import resolve
from tensorkiln.targets.tools import can_build

__all__ = ["TargetEntry", "can_build", "can_run", "catalogue", "device_name", "resolve"]
