"""Every family of operators beside its peers. See `__main__.py`."""
