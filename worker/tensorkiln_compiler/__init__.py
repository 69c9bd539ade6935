"""A plain library: (model file, spec, tuning records) -> library and report."""
