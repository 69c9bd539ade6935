"""`tensorkiln worker`. Every command imports this, so it imports little."""

from __future__ import annotations

import argparse


def worker(parser: argparse.ArgumentParser) -> None:
    """Join a service and compile its jobs."""
    parser.epilog = "A service with tokens needs one in TENSORKILN_TOKEN."
    parser.add_argument("--server", metavar="URL", help="the service (http://127.0.0.1:8000)")
    parser.add_argument("--broker-url", metavar="URL", help="its Redis, if it has one")
    parser.add_argument("--name", dest="worker_name", help="as listed (the host's name)")
    parser.add_argument("--lanes", help="which jobs it takes: build, tune or both (build,tune)")
    parser.add_argument("--sandbox", help="auto, full, namespaces, landlock or none (auto)")
    parser.add_argument("--check", action="store_true", help="exit 0 if one here is healthy")
    parser.add_argument("--until-eof", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--embedded", action="store_true", help=argparse.SUPPRESS)
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    from tensorkiln_worker.scratch import has_healthy_worker
    from tensorkiln_worker.settings import Settings

    names = ("server", "broker_url", "worker_name", "lanes", "sandbox")
    settings = Settings.load(**{name: getattr(options, name) for name in names})
    if options.check:
        return 0 if has_healthy_worker(settings) else 1
    from tensorkiln_worker.daemon import run_worker

    run_worker(settings, until_eof=options.until_eof, embedded=options.embedded)
    return 0
