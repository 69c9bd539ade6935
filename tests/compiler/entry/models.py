import numpy as np
import torch

from tests.compiler.building import compile_ok
from tests.compiler.codegen.models import build, parse

LAYERS = """layers (float[rows, 256] x) => (float[rows, 256] y) {
    p = MatMul(x, a)  r = Relu(p)  y = MatMul(r, b) }"""


def deep(folder, target):
    """Six products, each of which rotates every row of 256 by one place, exactly."""
    steps = " ".join(f"h{i + 1} = MatMul(h{i}, w{i})" for i in range(6))
    rotation = np.roll(np.eye(256, dtype="float16"), 1, 1)
    text = f"deep (float16[rows, 256] h0) => (float16[rows, 256] h6) {{ {steps} }}"
    model = parse(text, **{f"w{i}": rotation for i in range(6)})
    return build(folder / "out", model, target, verify="off")


class RunningTotal(torch.nn.Module):
    """Returns table[ids] + total, and its old total, and adds the rows to the total."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.arange(4096.0).reshape(1024, 4))
        self.register_buffer("total", torch.tensor([10.0, 20.0, 30.0, 40.0]))

    def forward(self, ids):
        rows, old = self.table[ids], self.total.clone()
        self.total.add_(rows.sum(0))
        return rows + old, old


def running_total(folder, **spec):
    """With separate weights."""
    sizes = ({0: torch.export.Dim("count", min=1, max=64)},)
    exported = torch.export.export(RunningTotal(), (torch.tensor([1, 2]),), dynamic_shapes=sizes)
    torch.export.save(exported, folder / "model.pt2")
    compile_ok(folder / "model.pt2", weights="separate", **spec)
    return next(folder.glob("*/model.so"))
