"""The CPU's candidates, in order of preference. The last always works."""

from tensorkiln_compiler.schedules.cpu.attention import FusedAttention
from tensorkiln_compiler.schedules.cpu.few_rows import FewRows
from tensorkiln_compiler.schedules.cpu.generic import ParallelVector, Serial
from tensorkiln_compiler.schedules.cpu.product import Product
from tensorkiln_compiler.schedules.cpu.rows import RowWise
from tensorkiln_compiler.schedules.cpu.window import Window
from tensorkiln_compiler.schedules.cpu.winograd import Winograd
from tensorkiln_compiler.schedules.kernel import Candidate

CANDIDATES: list[Candidate] = [
    FewRows(),
    Product(),
    Winograd(),
    Window(),
    RowWise(),
    FusedAttention(),
    ParallelVector(),
    Serial(),
]
