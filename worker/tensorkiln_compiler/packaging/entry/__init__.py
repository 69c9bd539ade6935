"""The C entry of a library: the runtime of `runtime/`, and the tables that it runs."""
