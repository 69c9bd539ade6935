"""NVIDIA architectures and cards, and the completion of a `cuda` target."""

from __future__ import annotations

import re
from typing import NamedTuple

from tensorkiln.contract.problem import KilnError
from tensorkiln.targets.draft import Config, Draft, commonest, invalid, suggest

STATIC_SHARED_BYTES = 48 * 1024


class Architecture(NamedTuple):
    shared_kib: int  # For one block, when the kernel opts in.
    multiprocessors: int  # Of a typical card, for when no card is named.
    cuda_major: int  # Whose compiler builds for it: one that knows it and that its driver loads.


ARCHITECTURES = {
    "sm_50": Architecture(48, 5, 12),
    "sm_52": Architecture(48, 16, 12),
    "sm_60": Architecture(48, 56, 12),
    "sm_61": Architecture(48, 20, 12),
    "sm_70": Architecture(96, 80, 12),
    "sm_72": Architecture(96, 8, 11),  # Xavier's last JetPack, 5, ships CUDA 11.4.
    "sm_75": Architecture(64, 40, 13),
    "sm_80": Architecture(163, 108, 13),
    "sm_86": Architecture(99, 82, 13),
    "sm_87": Architecture(163, 16, 12),  # Orin's JetPack 6 ships CUDA 12.
    "sm_89": Architecture(99, 128, 13),
    "sm_90": Architecture(227, 132, 13),
    "sm_100": Architecture(227, 148, 13),
    "sm_103": Architecture(227, 148, 13),
    "sm_110": Architecture(227, 20, 13),
    "sm_120": Architecture(99, 170, 13),
    "sm_121": Architecture(99, 48, 13),
}
# The last JetPack of these boards ships CUDA 10.2, whose compiler is not on PyPI.
_CUDA_10_BOARDS = ("sm_53", "sm_62")
# These GPUs are part of a board, whose CPU is then known too.
BOARD_CPUS = {
    "sm_72": "carmel",
    "sm_87": "cortex-a78",
    "sm_110": "neoverse-v3ae",
    "sm_121": "cortex-a725",
}
JETSONS = ("sm_72", "sm_87", "sm_110")


class Card(NamedTuple):
    name: str
    arch: str
    multiprocessors: int
    memory_gb_per_second: float
    fp32_tflops: float
    fp16_tflops: float | None = None  # Dense, on tensor cores, accumulating in fp32.
    aliases: tuple[str, ...] = ()

    def limits(self) -> dict[str, int | float]:
        limits = {
            "multiprocessors": self.multiprocessors,
            "memory_bytes_per_second": self.memory_gb_per_second * 1e9,
            "fp32_flops": self.fp32_tflops * 1e12,
        }
        return limits | ({"fp16_flops": self.fp16_tflops * 1e12} if self.fp16_tflops else {})


CARDS = (
    Card("gtx-750-ti", "sm_50", 5, 86.4, 1.4),
    Card("gtx-980", "sm_52", 16, 224, 5.0),
    Card("p100", "sm_60", 56, 732, 10.6),
    Card("gtx-1050-ti", "sm_61", 6, 112, 2.1),
    Card("gtx-1060", "sm_61", 10, 192, 4.4),
    Card("gtx-1070", "sm_61", 15, 256, 6.5),
    Card("gtx-1080", "sm_61", 20, 320, 8.9),
    Card("gtx-1080-ti", "sm_61", 28, 484, 11.3),
    Card("v100", "sm_70", 80, 900, 15.7, 125),
    Card("jetson-agx-xavier", "sm_72", 8, 136.5, 1.4, 11, ("xavier", "jetson-xavier")),
    Card("jetson-xavier-nx", "sm_72", 6, 59.7, 0.84, 6, ("xavier-nx",)),
    Card("t4", "sm_75", 40, 320, 8.1, 65),
    Card("gtx-1660", "sm_75", 22, 192, 5.0),
    Card("rtx-2080-ti", "sm_75", 68, 616, 13.4, 53.8),
    Card("a100", "sm_80", 108, 1555, 19.5, 312, ("a100-sxm4-40gb", "a100-pcie-40gb", "a100-40gb")),
    Card("a100-80gb", "sm_80", 108, 2039, 19.5, 312, ("a100-sxm4-80gb",)),
    Card("a30", "sm_80", 56, 933, 10.3, 165),
    Card("a10", "sm_86", 72, 600, 31.2, 125),
    Card("a10g", "sm_86", 80, 600, 31.5, 70),
    Card("a40", "sm_86", 84, 696, 37.4, 149.7),
    Card("rtx-a6000", "sm_86", 84, 768, 38.7, 154.8),
    Card("rtx-3060", "sm_86", 28, 360, 12.7, 25.5),
    Card("rtx-3070", "sm_86", 46, 448, 20.3, 40.6),
    Card("rtx-3080", "sm_86", 68, 760, 29.8, 59.5),
    Card("rtx-3090", "sm_86", 82, 936, 35.6, 71),
    Card("jetson-agx-orin", "sm_87", 16, 204.8, 5.3, 43, ("orin", "jetson-orin", "agx-orin")),
    Card("jetson-orin-nx", "sm_87", 8, 102.4, 1.9, 15, ("orin-nx",)),
    Card("jetson-orin-nano", "sm_87", 8, 68, 1.3, 10, ("orin-nano",)),
    Card("l4", "sm_89", 58, 300, 30.3, 121),
    Card("l40s", "sm_89", 142, 864, 91.6, 362),
    Card("rtx-4060", "sm_89", 24, 272, 15.1, 30.2),
    Card("rtx-4070", "sm_89", 46, 504, 29.1, 58.3),
    Card("rtx-4080", "sm_89", 76, 716.8, 48.7, 97.5),
    Card("rtx-4090", "sm_89", 128, 1008, 82.6, 165.2),
    Card("h100", "sm_90", 132, 3350, 67, 989, ("h100-sxm", "h100-80gb-hbm3")),
    Card("h100-pcie", "sm_90", 114, 2000, 51, 756),
    Card("h100-nvl", "sm_90", 132, 3900, 60, 835),
    Card("h200", "sm_90", 132, 4800, 67, 989),
    Card("b200", "sm_100", 148, 7700, 75, 2250),
    Card("rtx-5080", "sm_120", 84, 960, 56.3, 112.6),
    Card("rtx-5090", "sm_120", 170, 1792, 104.8, 209.5),
)


def card_config(card: Card) -> Config:
    return {"kind": "cuda", "arch": card.arch}


def arch_number(arch: str) -> int:
    return int(arch.removeprefix("sm_"))


def runs_machine_code(card: str, built_for: str) -> bool:
    """It runs on later cards of its own generation, but never to or from a Jetson."""
    own, code = arch_number(card), arch_number(built_for)
    is_jetson = card in JETSONS or built_for in JETSONS
    return own == code if is_jetson else 0 <= own - code <= own % 10


def unsuited(architectures: list[str], ptx: str | None) -> list[str]:
    """The known architectures that can run neither this machine code nor this PTX."""
    return [
        card
        for card in ARCHITECTURES
        if not any(runs_machine_code(card, each) for each in architectures)
        and not (ptx and arch_number(card) > arch_number(ptx))
    ]


def cuda_major(architectures: list[str]) -> int:
    """The CUDA generation that builds one library for all of these."""
    return min(ARCHITECTURES[arch].cuda_major for arch in architectures)


def complete(draft: Draft, *, named: bool) -> None:
    config = draft.config
    given = config.pop("arch", None) or config.get("mcpu")
    config.pop("mcpu", None)
    if given is None:
        given, named = _adopt_fleet_gpu(draft), True
    draft.architectures = _read_architectures(given)
    arch = config["arch"] = draft.architectures[0]
    draft.key = "cuda/" + "+".join(draft.architectures)
    draft.name = draft.name or ",".join(draft.architectures)
    draft.limits.setdefault("multiprocessors", ARCHITECTURES[arch].multiprocessors)
    draft.limits["shared_memory_per_block"] = 1024 * min(
        ARCHITECTURES[each].shared_kib for each in draft.architectures
    )
    limits = {
        "max_threads_per_block": 1024,
        "max_shared_memory_per_block": STATIC_SHARED_BYTES,
        "thread_warp_size": 32,
        "registers_per_block": 65536,
    }
    draft.fill_limits(limits, announce=not named)
    draft.cap_limits(limits | {"max_num_threads": 1024})
    if arch in BOARD_CPUS:
        board = {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": BOARD_CPUS[arch]}
        config.setdefault("host", board)


def _adopt_fleet_gpu(draft: Draft) -> str:
    worker = commonest(hardware for hardware in draft.fleet if hardware.gpus)
    if worker is None:
        raise KilnError(
            "target_needs_architecture",
            "The target is `cuda`, but no worker has a GPU to take the architecture from.",
            "Name the card or its architecture, such as h100, 'RTX 4090' or sm_89. On the machine "
            "with the card, `tensorkiln targets --detect` prints it.",
        )
    gpu = worker.gpus[0]
    draft.name = gpu.name
    card = next((card for card in CARDS if _is_called(card, gpu.name)), None)
    draft.limits = (card.limits() if card else {}) | {"multiprocessors": gpu.multiprocessors}
    draft.config.setdefault("host", {"kind": "llvm", "mtriple": f"{worker.cpu.arch}-linux-gnu"})
    return gpu.arch


def _is_called(card: Card, name: str) -> bool:
    words = re.sub(r"^(nvidia-|geforce-|tesla-)+", "", name.lower().replace(" ", "-"))
    return words in (card.name, *card.aliases)


def _read_architectures(given: str | list[str]) -> list[str]:
    words = re.split(r"[,+;\s]+", given.strip()) if isinstance(given, str) else given
    architectures = sorted({_read_architecture(word) for word in words}, key=arch_number)
    major = cuda_major(architectures)
    # CUDA 11 has no nvFatbin to join architectures with, and CUDA 12 does not know sm_110.
    unknown = [
        arch
        for arch in architectures
        if (major == 11 and arch != "sm_72") or (major == 12 and arch == "sm_110")
    ]
    if unknown:
        raise invalid(
            f"No one CUDA compiler builds for all of {', '.join(architectures)}.",
            f"Build a second library for {', '.join(unknown)}.",
        )
    return architectures


def _read_architecture(word: str) -> str:
    match = re.fullmatch(r"(?:sm|compute)?[_-]?(\d{1,2})\.?(\d)[af]?", word.lower())
    arch = f"sm_{match[1]}{match[2]}" if match else word
    if arch in ARCHITECTURES:
        return arch
    if match and (arch_number(arch) < 50 or arch in _CUDA_10_BOARDS):
        raise KilnError(
            "target_unsupported",
            f"{arch} needs a CUDA release older than any that TensorKiln builds with.",
            "Build for that machine's CPU instead.",
        )
    raise KilnError(
        "unknown_target",
        f"{word!r} is not a CUDA architecture.",
        f"{suggest(arch, ARCHITECTURES)}All of them: {', '.join(ARCHITECTURES)}.",
    )
