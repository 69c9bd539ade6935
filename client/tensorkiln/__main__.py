"""`python -m tensorkiln` is the `tensorkiln` command."""

from tensorkiln.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
