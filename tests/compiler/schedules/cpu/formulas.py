"""What the kernels should compute, in NumPy and double precision."""

import numpy as np


def windows(image, window, strides, padding, dilation, fill=0.0):
    """An NCHW image as `[N, C, rows, columns, *window]`."""
    top, left, bottom, right = padding
    widths = [(0, 0), (0, 0), (top, bottom), (left, right)]
    padded = np.pad(image.astype("float64"), widths, constant_values=fill)
    reach = [(size - 1) * step + 1 for size, step in zip(window, dilation, strict=True)]
    every = np.lib.stride_tricks.sliding_window_view(padded, reach, (2, 3))
    return every[:, :, :: strides[0], :: strides[1], :: dilation[0], :: dilation[1]]


def conv(image, weights, strides=(1, 1), padding=(0, 0, 0, 0), dilation=(1, 1), groups=1):
    taps = windows(image, weights.shape[2:], strides, padding, dilation)
    pairs = zip(np.split(taps, groups, 1), np.split(weights.astype("float64"), groups), strict=True)
    return np.concatenate([np.einsum("ncyxij,ocij->noyx", *p, optimize=True) for p in pairs], 1)


def softmax(x):
    with np.errstate(invalid="ignore"):
        weights = np.exp(x.astype("float64") - x.max(-1, keepdims=True, initial=-np.inf))
    return weights / weights.sum(-1, keepdims=True)
