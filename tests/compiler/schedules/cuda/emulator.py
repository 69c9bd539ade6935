"""Runs a launch of one of our CUDA kernels on the CPU, through emulation.h."""

import ctypes
import subprocess
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from tvm import tirx

from tensorkiln_compiler.backends.cuda.source import template
from tensorkiln_compiler.backends.cuda.source_kernel import Repeated, TensorMap, workspace_in

_GUARD = 4096


def emulate(kernel, launch, arrays, folder, buffers=None):
    """`arrays` has one array for each buffer of the kernel; returns them after the launch."""
    if kernel.size(launch.grid[0]) == 0:
        return arrays
    guarded = [_guarded(array) for array in arrays]
    index = {buffer: position for position, buffer in enumerate(buffers or kernel.buffers)}

    def spell(argument):
        if isinstance(argument, TensorMap):
            width = np.dtype(str(argument.buffer.dtype)).itemsize
            steps = argument.element_strides or [1] * len(argument.box)
            _check_map(kernel, argument, width, steps)
            lists = (argument.shape, argument.byte_strides, argument.box, steps)
            spelled = ", ".join("{" + ", ".join(map(spell, each)) + "}" for each in lists)
            data = f"data[{index[argument.buffer]}]"
            return f"CUtensorMap{{{data}, {width}, {argument.swizzle_bytes}, {spelled}}}"
        if tirx.is_buffer_var(argument):
            return f"Pointer{{data[{index[argument]}]}}"
        sizes.append(kernel.size(argument))
        return f"sizes[{len(sizes) - 1}]"

    sizes = []
    shape = [spell(launch.grid[0]), launch.block[0], launch.shared_bytes]
    shape.append(launch.cluster[0] if launch.cluster else 1)
    call = f"{launch.name}({', '.join(map(spell, launch.arguments))})"
    source = f"""{launch.source}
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


def _check_map(kernel, tensor_map, width, steps):
    """What the driver demands of one."""
    assert all(kernel.size(size) > 0 for size in tensor_map.shape)
    assert all(kernel.size(stride) % 16 == 0 for stride in tensor_map.byte_strides)
    assert max(tensor_map.box) <= 256 and max(steps) <= 8 and tensor_map.box[0] * width % 16 == 0


def emulate_all(kernel, launches, arrays, folder):
    """Its workspace starts as NaNs."""
    workspace, count = workspace_in(kernel.func, launches), len(arrays)
    shapes = [([kernel.size(n) for n in each.shape], str(each.dtype)) for each in workspace]
    arrays = [
        *arrays,
        *(
            np.full(shape, -1 if "int" in dtype else np.nan).astype(dtype)
            for shape, dtype in shapes
        ),
    ]

    def run(kernel, launches, arrays):
        for launch in launches:
            if not isinstance(launch, Repeated):
                arrays = emulate(kernel, launch, arrays, folder, [*kernel.buffers, *workspace])
                continue
            for number in range(kernel.size(launch.count)):
                now = replace(kernel, sizes={**kernel.sizes, launch.counter.name: number})
                arrays = run(now, launch.launches, arrays)
        return arrays

    return run(kernel, launches, arrays)[:count]


def compile_emulated(source, library):
    header = (Path(__file__).parent / "emulation.h").read_text()
    text = source.replace(template("ptx.cuh"), header).encode()
    checks = ["-fsanitize=alignment", "-fno-sanitize-recover=all", "-fno-strict-aliasing"]
    compiler = ["g++", "-std=c++17", "-Og", "-w", "-march=native", "-shared", "-fPIC", *checks]
    subprocess.run([*compiler, "-xc++", "-", "-o", library], input=text, check=True)
    return library


@cache
def _compiled(source, folder):
    library = compile_emulated(source, folder / f"{len(list(folder.iterdir()))}.so")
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
