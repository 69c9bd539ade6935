"""Runs a launch of one of our CUDA kernels on the CPU, through emulation.h."""

import ctypes
import subprocess
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from tvm import tirx

from tensorkiln_compiler.backends.cuda.source import template
from tensorkiln_compiler.backends.cuda.source_kernel import Repeated, TensorMap

_GUARD = 4096


def emulate(kernel, launch, arrays, folder):
    """`arrays` has one array for each buffer of the kernel; returns them after the launch."""
    guarded = [_guarded(array) for array in arrays]
    index = {buffer: position for position, buffer in enumerate(kernel.buffers)}

    def spell(argument):
        if isinstance(argument, TensorMap):
            numbers = [*map(kernel.size, argument.shape), *argument.byte_strides, argument.box[1]]
            numbers.append(128 // argument.box[0])
            return f"CUtensorMap{{data[{index[argument.buffer]}], {', '.join(map(str, numbers))}}}"
        if tirx.is_buffer_var(argument):
            return f"Pointer{{data[{index[argument]}]}}"
        sizes.append(kernel.size(argument))
        return f"sizes[{len(sizes) - 1}]"

    sizes = []
    shape = [spell(launch.grid[0]), launch.block[0], launch.shared_bytes]
    shape.append(launch.cluster[0] if launch.cluster else 1)
    call = f"{launch.name}({', '.join(map(spell, launch.arguments))})"
    header = (Path(__file__).parent / "emulation.h").read_text()
    source = f"""{launch.source.replace(template("ptx.cuh"), header)}
        struct Pointer {{ char* data; template <class T> operator T*() {{ return (T*)data; }} }};
        extern "C" const char* run(char** data, long* sizes) {{
          return emulation::launch({", ".join(map(str, shape))}, [=] {{ {call}; }});
        }}"""
    addresses = (ctypes.c_void_p * len(arrays))(*(view.ctypes.data for _, view in guarded))
    fault = _compiled(source, folder)(addresses, (ctypes.c_long * len(sizes))(*sizes))
    assert fault is None, fault
    for guards, _ in guarded:
        assert all((guard == 0xFF).all() for guard in guards), "a write out of bounds"
    return [view for _, view in guarded]


def emulate_all(kernel, launches, arrays, folder):
    for launch in launches:
        if not isinstance(launch, Repeated):
            arrays = emulate(kernel, launch, arrays, folder)
            continue
        for number in range(kernel.size(launch.count)):
            now = replace(kernel, sizes={**kernel.sizes, launch.counter.name: number})
            arrays = emulate_all(now, launch.launches, arrays, folder)
    return arrays


@cache
def _compiled(source, folder):
    library = folder / f"{len(list(folder.iterdir()))}.so"
    checks = ["-fsanitize=alignment", "-fno-sanitize-recover=all", "-fno-strict-aliasing"]
    compiler = ["g++", "-std=c++17", "-Og", "-w", "-march=native", "-shared", "-fPIC", *checks]
    subprocess.run([*compiler, "-xc++", "-", "-o", library], input=source.encode(), check=True)
    run = ctypes.CDLL(str(library)).run
    run.restype = ctypes.c_char_p
    return run


def _guarded(array):
    """A copy between bytes that read as NaN."""
    memory = np.full(array.nbytes + 2 * _GUARD + 256, 0xFF, np.uint8)
    start = _GUARD + -memory.ctypes.data % 256
    view = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    view[...] = array
    return (memory[:start], memory[start + array.nbytes :]), view
