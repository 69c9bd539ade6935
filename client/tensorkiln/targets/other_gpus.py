"""OpenCL, WebGPU, ROCm, Metal and Vulkan: named devices, and the completion of their targets."""

from __future__ import annotations

from tensorkiln.contract.problem import KilnError
from tensorkiln.targets.draft import Config, Draft, suggest

_MAC = {"kind": "llvm", "mtriple": "arm64-apple-macos", "mcpu": "apple-m1"}
# Threads in a block, shared bytes and warp size: what every common device of the kind allows.
_LIMITS = {
    "opencl": (256, 16384, 1),
    "webgpu": (256, 16384, 1),
    "vulkan": (256, 16384, 1),
    "metal": (256, 32768, 32),
    # With no card to ask, TVM compiles AMD kernels for at most 256 threads.
    "rocm": (256, 65536, 64),
}
# How a machine gets a device of each kind.
DRIVERS = {
    "opencl": "Install the GPU's OpenCL driver. For one on the CPU, "
    "`apt install ocl-icd-libopencl1 pocl-opencl-icd`.",
    "vulkan": "Install the GPU's Vulkan driver. For AMD, Intel or the CPU, "
    "`apt install libvulkan1 mesa-vulkan-drivers`.",
    "rocm": "Install ROCm, and give this user /dev/kfd and /dev/dri.",
}
_VULKAN_BUFFERS = 16
AMD_ARCHITECTURES = (
    *("gfx900", "gfx906", "gfx908", "gfx90a", "gfx942", "gfx950"),
    *("gfx1010", "gfx1030", "gfx1031", "gfx1032", "gfx1034", "gfx1035", "gfx1036"),
    *("gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151", "gfx1200", "gfx1201"),
)
NAMED: dict[tuple[str, ...], Config] = {
    ("opencl",): {"kind": "opencl"},
    ("webgpu", "wgsl"): {"kind": "webgpu"},
    ("vulkan", "spirv"): {"kind": "vulkan"},
    ("metal", "m1", "m1-gpu", "m2", "m2-gpu", "m3", "m3-gpu", "m4", "m4-gpu"): {"kind": "metal"},
    ("mi100",): {"kind": "rocm", "mcpu": "gfx908"},
    ("mi250", "mi210", "mi250x"): {"kind": "rocm", "mcpu": "gfx90a"},
    ("mi300x", "mi300"): {"kind": "rocm", "mcpu": "gfx942"},
    ("rx-6800", "rx-6800-xt", "rx-6900-xt"): {"kind": "rocm", "mcpu": "gfx1030"},
    ("rx-7900-xtx", "rx-7900-xt", "rx-7900"): {"kind": "rocm", "mcpu": "gfx1100"},
}


def complete(draft: Draft, *, named: bool) -> None:
    config, kind = draft.config, draft.config["kind"]
    threads, shared_bytes, warp = _LIMITS[kind]
    draft.key = kind
    if kind == "rocm":
        mcpu = _read_amd_architecture(config)
        draft.key, draft.name = f"rocm/{mcpu}", draft.name or mcpu
        config["mtriple"] = "amdgcn-amd-amdhsa-hcc"
        warp = 64 if mcpu.startswith("gfx9") else 32
    elif kind == "metal":
        config.setdefault("host", dict(_MAC))
    limits = {
        "max_threads_per_block": threads,
        "max_shared_memory_per_block": shared_bytes,
        "thread_warp_size": warp,
    }
    if kind == "vulkan":
        limits["max_per_stage_descriptor_storage_buffer"] = _VULKAN_BUFFERS
    draft.fill_limits(limits, announce=not named)
    if kind == "rocm":
        draft.cap_limits(limits | {"max_num_threads": threads})
    draft.name = draft.name or kind
    draft.limits = {
        "threads_per_block": config["max_threads_per_block"],
        "shared_memory_per_block": config["max_shared_memory_per_block"],
    }
    if kind == "webgpu":  # The one kind that knows this limit only as max_num_threads.
        del config["max_threads_per_block"]


def _read_amd_architecture(config: Config) -> str:
    if "mcpu" not in config:
        raise KilnError(
            "target_needs_architecture",
            "The target is `rocm`, but it names no GPU.",
            "Name the card or its architecture, such as mi250 or gfx1030; `rocminfo` prints it.",
        )
    mcpu = str(config["mcpu"])
    if mcpu not in AMD_ARCHITECTURES:
        raise KilnError(
            "unknown_target",
            f"{mcpu!r} is not an AMD GPU architecture that TensorKiln knows.",
            f"{suggest(mcpu, AMD_ARCHITECTURES)}`rocminfo` prints yours.",
        )
    return mcpu
