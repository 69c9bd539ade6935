"""Everything that depends on the kind of target. `base.py` says what a back end is."""
