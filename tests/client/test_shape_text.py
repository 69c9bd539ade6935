from contextlib import suppress

from hypothesis import given, settings
from hypothesis import strategies as st

from tensorkiln.cli.spec_file import parse_shape

seeded = settings(derandomize=True, database=None, deadline=None)
SIZES = st.integers(0, 10**12)


def symbols(letters):
    return st.text(letters, min_size=1, max_size=6)


@seeded
@given(st.lists(SIZES | symbols("abn_"), max_size=6))
def test_a_shape_written_with_x_is_read_back(shape):
    assert parse_shape("x".join(map(str, shape))) == shape


@seeded
@given(st.lists(SIZES | symbols("abx_"), min_size=1, max_size=6))
def test_with_commas_a_symbol_may_hold_an_x(shape):
    assert parse_shape("".join(f"{size}," for size in shape)) == shape


@seeded
@given(st.text("0123x,[]() -.a\u00d7\u00b2\0", max_size=12))
def test_any_text_is_refused_or_has_no_empty_or_numeric_symbol(text):
    shape = []
    with suppress(ValueError):
        shape = parse_shape(text)
    for size in shape:
        assert isinstance(size, int) or (size and not (size.isascii() and size.isdigit()))
