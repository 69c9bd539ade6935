import torch

from tests.compiler.building import compile_ok

LAYERS = """layers (float[rows, 256] x) => (float[rows, 256] y) {
    p = MatMul(x, a)  r = Relu(p)  y = MatMul(r, b) }"""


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
