"""`python -m tensorkiln_worker` is `tensorkiln worker`, also where nothing is installed."""

import argparse

from tensorkiln.hosting.process import run_command
from tensorkiln_worker.commands import worker

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m tensorkiln_worker", description=worker.__doc__)
    worker(parser)
    raise SystemExit(run_command(parser))
