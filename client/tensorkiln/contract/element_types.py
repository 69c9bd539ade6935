"""The types of a library's tensors, as DLPack numbers them."""

INT, UINT, FLOAT, BFLOAT, BOOL, FLOAT8 = 0, 1, 2, 4, 6, 10
# The code and the bits, by NumPy's name.
DLPACK_TYPES = {
    **{f"int{bits}": (INT, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (UINT, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (FLOAT, bits) for bits in (16, 32, 64)},
    "bfloat16": (BFLOAT, 16),
    "float8_e4m3fn": (FLOAT8, 8),
    "bool": (BOOL, 8),
}
TYPE_NAMES = {pair: name for name, pair in DLPACK_TYPES.items()}
