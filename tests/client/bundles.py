"""Runs a bundle's example as someone without TensorKiln or PyTorch would."""

import subprocess
import sys

_SCRIPT = """import runpy, sys
sys.modules.update(tensorkiln=None, torch=None)
runpy.run_path("example.py")"""
PYTHON_EXAMPLE = [sys.executable, "-c", _SCRIPT]


def run_example(folder):
    return subprocess.check_output(PYTHON_EXAMPLE, cwd=folder, text=True)
