"""Named CPUs, and the completion of an `llvm` target or of a GPU's host."""

from __future__ import annotations

import re

from tensorkiln.contract.hardware import Cpu
from tensorkiln.contract.problem import KilnError
from tensorkiln.targets.cpu_features import FEATURES
from tensorkiln.targets.draft import Config, Draft, commonest, invalid, suggest, tvm_facts

BASELINES = {"x86_64": "x86-64", "aarch64": "generic"}
LEVELS = ("x86-64", "x86-64-v2", "x86-64-v3", "x86-64-v4")
_ASSUMED_CORES = 8
_ARCH_SPELLINGS = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
# Switching a feature off in LLVM also switches off all that builds on it.
_BUILT_ON = {
    "avx512f": r"avx512.*",
    "avx2": r"avx512.*|avxvnni",
    "avx": r"avx.*|fma.*|f16c|xop",
    "sve": r"sve.*",
}


def _cpu(arch: str, mcpu: str, cores: int | None = None, mattr: str = "") -> Config:
    config: Config = {"kind": "llvm", "mtriple": f"{arch}-linux-gnu", "mcpu": mcpu}
    return config | ({"num-cores": cores} if cores else {}) | ({"mattr": [mattr]} if mattr else {})


# The catalogue's entries, each with its other names. Every CPU that LLVM knows also resolves.
NAMED: dict[tuple[str, ...], Config] = {
    ("x86-64", "amd64", "x64", "x86-64-v1"): _cpu("x86_64", "x86-64"),
    ("x86-64-v2",): _cpu("x86_64", "x86-64-v2"),
    ("x86-64-v3", "avx2"): _cpu("x86_64", "x86-64-v3"),
    ("x86-64-v4", "avx512"): _cpu("x86_64", "x86-64-v4"),
    ("haswell",): _cpu("x86_64", "haswell"),
    ("skylake-avx512",): _cpu("x86_64", "skylake-avx512"),
    ("icelake-server", "icelake"): _cpu("x86_64", "icelake-server"),
    ("sapphirerapids",): _cpu("x86_64", "sapphirerapids"),
    ("alderlake",): _cpu("x86_64", "alderlake"),
    ("zen2", "rome"): _cpu("x86_64", "znver2"),
    ("zen3", "milan"): _cpu("x86_64", "znver3"),
    ("zen4", "genoa"): _cpu("x86_64", "znver4"),
    ("zen5", "turin"): _cpu("x86_64", "znver5"),
    ("aarch64", "arm64", "armv8"): _cpu("aarch64", "generic"),
    ("graviton2", "graviton", "altra"): _cpu("aarch64", "neoverse-n1"),
    ("graviton3",): _cpu("aarch64", "neoverse-v1"),
    ("graviton4",): _cpu("aarch64", "neoverse-v2"),
    ("raspberry-pi-3", "rpi3"): _cpu("aarch64", "cortex-a53", 4),
    ("raspberry-pi-4", "rpi4", "raspberry-pi", "raspberry-pi-4b"): _cpu("aarch64", "cortex-a72", 4),
    ("raspberry-pi-5", "rpi5"): _cpu("aarch64", "cortex-a76", 4),
}


def architecture(config: Config) -> str:
    """Of a completed `llvm` target: x86_64 or aarch64."""
    return _ARCH_SPELLINGS[config["mtriple"].split("-")[0]]


def is_macos(config: Config) -> bool:
    return "apple" in config["mtriple"]


def required_features(config: Config) -> set[str]:
    """What code built for a completed `llvm` target may use."""
    arch = architecture(config)
    features = set(tvm_facts()[arch][config["mcpu"]].split())
    for attribute in config.get("mattr", ()):
        name = attribute[1:]
        if attribute.startswith("+"):
            features |= {name} & FEATURES[arch].keys()
        else:
            dependent = _BUILT_ON.get(name, re.escape(name))
            features = {f for f in features if f != name and not re.fullmatch(dependent, f)}
    return features


def missing_features(config: Config, cpu: Cpu) -> list[str]:
    return sorted(required_features(config) - set(cpu.features))


def describe(cpu: Cpu) -> Config:
    """The target that makes full use of this CPU."""
    return _cpu(cpu.arch, cpu.mcpu, cpu.cores) | {"mattr": [f"+{f}" for f in sorted(cpu.features)]}


def complete(draft: Draft) -> None:
    config = draft.config
    if config.get("mcpu") == "native":
        _adopt_fleet_cpu(draft)
    elif not config.keys() & {"mcpu", "mtriple", "mattr"}:
        if draft.fleet:
            _adopt_fleet_cpu(draft)
        else:
            config["mcpu"] = "x86-64-v2"
        draft.repair(
            "target_cpu_assumed",
            f"`llvm` names no CPU, so the library is built for {config['mcpu']} and may not run "
            "on an older one.",
            "Name the CPU: native, x86-64-v3, graviton3, or x86-64 for any PC.",
            "warning",
        )
    complete_machine(config)
    arch, features = architecture(config), required_features(config)
    plain = required_features(config | {"mattr": []})
    changes = [f"+{f}" for f in sorted(features - plain)]
    changes += [f"-{f}" for f in sorted(plain - features)]
    draft.name = draft.name or config["mcpu"]
    draft.key = f"llvm/{arch}/{config['mcpu']}{''.join(changes)}"
    wide = arch == "aarch64" or "avx512f" in features
    draft.limits = {
        "vector_bits": 512 if "avx512f" in features else 256 if "avx" in features else 128,
        "vector_registers": 32 if wide else 16,
        "cores": config.setdefault("num-cores", _ASSUMED_CORES),
    }


def complete_machine(config: Config) -> None:
    """Give an `llvm` target a triple and a CPU, and check both: LLVM only warns, or aborts."""
    facts, mcpu = tvm_facts(), config.get("mcpu")
    if "mtriple" in config:
        config["mtriple"] = _read_triple(config["mtriple"])
    else:
        only_arm = mcpu in facts["aarch64"] and mcpu not in facts["x86_64"]
        config["mtriple"] = "aarch64-linux-gnu" if only_arm else "x86_64-linux-gnu"
    arch = architecture(config)
    if config.setdefault("mcpu", BASELINES[arch]) not in facts[arch]:
        raise KilnError(
            "unknown_target",
            f"LLVM knows no {arch} CPU called {mcpu!r}.",
            f"{suggest(str(mcpu), facts[arch])}`tensorkiln targets` lists the common ones.",
        )
    attributes = [word for entry in config.pop("mattr", ()) for word in entry.split(",") if word]
    for word in attributes:
        if not re.fullmatch(r"[+-]?[a-z0-9][a-z0-9._-]*", word):
            raise invalid(f"{word!r} is not a CPU feature.", "Write features as +avx2 or -fma.")
    if attributes:
        config["mattr"] = [word if word[0] in "+-" else f"+{word}" for word in attributes]


def _read_triple(triple: str) -> str:
    arch = _ARCH_SPELLINGS.get(triple.split("-")[0])
    if arch and re.search(r"apple-(macos|darwin)", triple):
        return f"{'arm64' if arch == 'aarch64' else arch}-apple-macos11"
    if arch and re.fullmatch(r"[^-]+(-(unknown|pc|none|redhat|conda))?(-linux(-gnu)?)?", triple):
        return f"{arch}-linux-gnu"
    raise KilnError(
        "target_unsupported",
        f"TensorKiln cannot link a library for {triple!r}.",
        "Use x86_64-linux-gnu, aarch64-linux-gnu or arm64-apple-macos. A Raspberry Pi needs its "
        "64-bit system.",
    )


def _adopt_fleet_cpu(draft: Draft) -> None:
    cpu = commonest(hardware.cpu for hardware in draft.fleet)
    if cpu is None:
        raise KilnError(
            "no_worker_connected",
            "The target is a worker's CPU, but no worker is connected.",
            "Start one with `tensorkiln worker`, or name a CPU, such as x86-64-v3.",
            status=503,
        )
    given = {name: value for name, value in draft.config.items() if name != "mcpu"}
    found = describe(cpu)
    draft.config.update(found | given | {"mattr": found["mattr"] + given.get("mattr", [])})
    draft.name = cpu.name
