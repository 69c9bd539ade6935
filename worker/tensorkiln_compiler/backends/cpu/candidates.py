"""The CPU's candidates, in order of preference. The last always works."""

from tensorkiln_compiler.backends.cpu.attention import FusedAttention
from tensorkiln_compiler.backends.cpu.few_rows import FewRows
from tensorkiln_compiler.backends.cpu.generic import ParallelVector, Serial
from tensorkiln_compiler.backends.cpu.product import Product
from tensorkiln_compiler.backends.cpu.rows import RowWise
from tensorkiln_compiler.backends.cpu.window import CpuWindow
from tensorkiln_compiler.backends.cpu.winograd import Winograd
from tensorkiln_compiler.schedules.candidate import Candidate

CANDIDATES: list[Candidate] = [
    FewRows(),
    Product(),
    Winograd(),
    CpuWindow(),
    RowWise(),
    FusedAttention(),
    ParallelVector(),
    Serial(),
]
