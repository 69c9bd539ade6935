"""Runs WebGPU libraries with PyPI's TVM, which has no runtime for them.

The library's own program and host code run in TVM, on a "device" whose memory is the CPU's. Each
kernel that they launch is compiled and run by a real implementation: wgpu on lavapipe.

    python -m tests.compiler.codegen.emulated_runtime FOLDER...

Each folder holds model.so and inputs.npz, and gets outputs.npz.
"""

import ctypes
import json
import struct
import sys
from functools import cache
from pathlib import Path

import numpy as np

from tensorkiln.targets.tvm_import import import_tvm

tvm = import_tvm()

from tensorkiln_compiler.backends.serialization import Reader  # noqa: E402

# WebGPU's defaults, which every browser grants.
WEBGPU_LIMITS = {
    "max-storage-buffers-per-shader-stage": 8,
    "max-compute-workgroup-storage-size": 16384,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroup-size-x": 256,
    "max-compute-workgroup-size-y": 256,
    "max-compute-workgroup-size-z": 64,
    "max-compute-workgroups-per-dimension": 65535,
}
usable_size = ctypes.CDLL(None).malloc_usable_size
usable_size.restype = ctypes.c_size_t


def memory(pointer):
    words = (ctypes.c_uint32 * (usable_size(pointer) // 4)).from_address(pointer.value)
    return np.ctypeslib.as_array(words)


def register(name, types, tags, run):
    def launch(*values):
        sizes = dict(zip(tags, values[len(types) :], strict=False))
        grid, block = (
            [max(1, sizes.get(f"{scope}.{axis}", 1)) for axis in "xyz"]
            for scope in ("blockIdx", "threadIdx")
        )
        arguments = [
            memory(value) if kind == "handle" else np.dtype(kind).type(value)
            for kind, value in zip(types, values, strict=False)
        ]
        run(name, arguments, grid, block)

    # A library looks among the global functions for what its modules lack.
    tvm.register_global_func(name, launch, override=True)


@cache
def webgpu_device():
    import wgpu

    return wgpu.gpu.request_adapter_sync().request_device_sync(required_limits=WEBGPU_LIMITS)


def load_webgpu(data):
    reader, device = Reader(data), webgpu_device()
    functions = reader.items(reader.function)
    sources = reader.sources()
    writes = {name: json.loads(tags[-1].split(":")[1]) for name, _, tags in functions}

    @cache
    def pipeline(name):
        kinds = ["storage" if written else "read-only-storage" for written in writes[name]]
        layout = device.create_bind_group_layout(
            entries=[
                {"binding": index, "visibility": "COMPUTE", "buffer": {"type": kind}}
                for index, kind in enumerate([*kinds, "uniform"])
            ]
        )
        return layout, device.create_compute_pipeline(
            layout=device.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": device.create_shader_module(code=sources[name])},
        )

    def run(name, arguments, grid, block):
        arrays = [each for each in arguments if each.ndim]
        scalars = b"".join(each.tobytes() for each in arguments if not each.ndim)
        buffers = [device.create_buffer_with_data(data=a, usage="STORAGE|COPY_SRC") for a in arrays]
        uniform = scalars + struct.pack("<I", grid[0])
        bound = [*buffers, device.create_buffer_with_data(data=uniform, usage="UNIFORM")]
        layout, compiled = pipeline(name)
        entries = [{"binding": i, "resource": {"buffer": each}} for i, each in enumerate(bound)]
        encoder = device.create_command_encoder()
        dispatch = encoder.begin_compute_pass()
        dispatch.set_pipeline(compiled)
        dispatch.set_bind_group(0, device.create_bind_group(layout=layout, entries=entries))
        dispatch.dispatch_workgroups(*grid)
        dispatch.end()
        device.queue.submit([encoder.finish()])
        for array, buffer, written in zip(arrays, buffers, writes[name], strict=True):
            if written:
                array[:] = np.frombuffer(device.queue.read_buffer(buffer), "uint32")

    for function in functions:
        pipeline(function[0])
        register(*function, run)


def install():
    def load_module(data):
        load_webgpu(bytes(data))
        return tvm.get_global_func("runtime.CSourceModuleCreate")("", "c", [], [])

    tvm.register_global_func("device_api.webgpu", tvm.get_global_func("device_api.cpu"))
    tvm.register_global_func("ffi.Module.load_from_bytes.webgpu", load_module)


if __name__ == "__main__":
    import tensorkiln

    install()
    for folder in map(Path, sys.argv[1:]):
        model = tensorkiln.load(folder / "model.so")
        inputs = dict(
            zip(
                (i.name for i in model.inputs), np.load(folder / "inputs.npz").values(), strict=True
            )
        )
        np.savez(folder / "outputs.npz", *model.run(inputs).values())
