"""The instruction-set features that decide whether a CPU can run a library.

Keys are LLVM's names and values are Linux's, from /proc/cpuinfo. Left out are features that LLVM
never uses unasked (cryptography, virtualization), which boards and hypervisors often hide.
"""

_X86_ALIKE = (
    "ssse3 sse4a popcnt cx16 movbe bmi2 adx f16c fma fma4 xop tbm gfni avx avx2 avx512f avx512cd "
    "avx512bw avx512dq avx512vl avx512ifma avx512vbmi"
)
FEATURES: dict[str, dict[str, str]] = {
    "x86_64": {name: name for name in _X86_ALIKE.split()}
    | {
        "sse3": "pni",
        "sse4.1": "sse4_1",
        "sse4.2": "sse4_2",
        "lzcnt": "abm",
        "bmi": "bmi1",
        "avxvnni": "avx_vnni",
        "avx512vnni": "avx512_vnni",
        "avx512vbmi2": "avx512_vbmi2",
        "avx512bitalg": "avx512_bitalg",
        "avx512vpopcntdq": "avx512_vpopcntdq",
        "avx512bf16": "avx512_bf16",
        "avx512fp16": "avx512_fp16",
    },
    "aarch64": {
        "neon": "asimd",
        "lse": "atomics",
        "rdm": "asimdrdm",
        "fullfp16": "asimdhp",
        "fp16fml": "asimdfhm",
        "dotprod": "asimddp",
        "complxnum": "fcma",
        "i8mm": "i8mm",
        "bf16": "bf16",
        "sve": "sve",
        "sve2": "sve2",
    },
}
