"""Record what the installed TVM knows of targets, so that resolving one needs no TVM.

Run it after changing TVM's version: python scripts/write_tvm_facts.py
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from tvm.target import Target, TargetKind, codegen, list_tags

from tensorkiln.targets.cpu_features import FEATURES

PATH = Path(__file__).parents[1] / "client/tensorkiln/targets/tvm_facts.json"
KINDS = ("llvm", "cuda", "opencl", "rocm", "metal", "vulkan", "webgpu")


def options_and_tags() -> dict[str, dict[str, Any]]:
    return {
        "options": {kind: sorted(TargetKind.options_from_name(kind)) for kind in KINDS},
        "tags": {name: _essentials(json.loads(str(tag))) for name, tag in list_tags().items()},
    }


def cpus() -> dict[str, dict[str, Any]]:
    facts: dict[str, dict[str, Any]] = {}
    for arch, checked in FEATURES.items():
        family = {"kind": "llvm", "mtriple": f"{arch}-linux-gnu"}
        facts[arch] = {}
        aliases = ["apple-m1", "apple-m2", "apple-m3"] if arch == "aarch64" else []
        for mcpu in [*map(str, codegen.llvm_get_cpu_archlist(Target(family))), *aliases]:
            if arch == "x86_64" and mcpu in _WITHOUT_64_BITS:
                continue
            features = set(map(str, codegen.llvm_get_cpu_features(Target(family | {"mcpu": mcpu}))))
            facts[arch][mcpu] = " ".join(sorted(features & set(checked)))
    return facts


def _essentials(config: dict[str, Any]) -> dict[str, Any]:
    kept = {"kind", "arch", "mcpu", "mtriple", "mattr", "num-cores"}
    if config["kind"] != "cuda":
        kept |= {"max_threads_per_block", "max_shared_memory_per_block", "thread_warp_size"}
    essentials = {name: config[name] for name in sorted(kept & set(config))}
    if "host" in config and config["kind"] != "llvm":
        essentials["host"] = _essentials(config["host"])
    return essentials


# LLVM lists these under x86_64 too, and aborts the process when asked to use one.
_WITHOUT_64_BITS = set(
    """athlon athlon-4 athlon-mp athlon-tbird athlon-xp c3 c3-2 geode i386 i486 i586 i686 k6 k6-2
    k6-3 lakemont pentium pentium-m pentium-mmx pentium2 pentium3 pentium3m pentium4 pentium4m
    pentium_4 pentium_4_sse3 pentium_ii pentium_iii pentium_iii_no_xmm_regs pentium_m pentium_mmx
    pentium_pro pentiumpro prescott winchip-c6 winchip2 yonah""".split()  # noqa: SIM905
)

if __name__ == "__main__":
    tables = [
        f' "{table}": {{\n'
        + ",\n".join(f"  {json.dumps(name)}: {json.dumps(rows[name])}" for name in sorted(rows))
        + "\n }"
        for table, rows in (options_and_tags() | cpus()).items()
    ]
    PATH.write_text("{\n" + ",\n".join(tables) + "\n}\n")
