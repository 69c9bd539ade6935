"""`python -m tensorkiln_service` is `tensorkiln serve`, also where nothing is installed."""

import argparse

from tensorkiln.hosting.process import run_command
from tensorkiln_service.commands import serve

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m tensorkiln_service", description=serve.__doc__)
    serve(parser)
    raise SystemExit(run_command(parser))
