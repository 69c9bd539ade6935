"""Small models of one kind of operator each, at usual and at awkward shapes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F


@dataclass(frozen=True)
class Ids:
    """An input of integers below `limit`. A plain tuple is the shape of one of floats."""

    limit: int
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Case:
    make: Callable[[], nn.Module]
    inputs: tuple
    # The axes of the first input that are symbolic.
    symbolic: tuple[int, ...] = ()

    def arrays(self):
        torch.manual_seed(0)
        return [
            torch.randint(each.limit, each.shape) if isinstance(each, Ids) else torch.randn(each)
            for each in self.inputs
        ]


class Function(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(make() for make in parts)

    def forward(self, *inputs):
        return self.function(*inputs, *self.parts)


def of(function, *inputs, parts=(), symbolic=()):
    """`function` gets the inputs, and then a module from each of `parts`."""
    return Case(partial(Function, function, *parts), inputs, symbolic)


def layer(kind, arguments, shape, symbolic=(), **options):
    def first(x, module):
        return result[0] if isinstance(result := module(x), tuple) else result

    return of(first, shape, parts=[partial(kind, *arguments, **options)], symbolic=symbolic)


def trained(kind):
    """A new norm scales by one and adds zero, which a compiler may leave out."""

    def make(*arguments, **options):
        module = kind(*arguments, **options)
        for parameter in module.parameters():
            nn.init.normal_(parameter)
        return module

    return make


def style_network():
    def block(a, b, size, stride=1):
        convolution = nn.Conv2d(a, b, size, stride)
        return [
            nn.ReflectionPad2d(size // 2),
            convolution,
            nn.InstanceNorm2d(b, affine=True),
            nn.ReLU(),
        ]

    body = [*block(3, 32, 9), *block(32, 64, 3, 2), *block(64, 64, 3), *block(64, 64, 3)]
    return nn.Sequential(*body, nn.Conv2d(64, 12, 3, padding=1), nn.PixelShuffle(2))


def volume_network():
    def block(a, b, stride):
        return [nn.Conv3d(a, b, 3, stride, 1), nn.InstanceNorm3d(b, affine=True), nn.LeakyReLU()]

    return nn.Sequential(*block(4, 32, 1), *block(32, 32, 1), *block(32, 64, 2), *block(64, 64, 1))


def grouped_network():
    def block(wide):
        grouped = nn.Conv2d(wide // 2, wide // 2, 3, padding=1, groups=32)
        parts = nn.Conv2d(wide, wide // 2, 1), grouped, nn.Conv2d(wide // 2, wide, 1)
        return [module for part in parts for module in (part, nn.ReLU())]

    return nn.Sequential(*block(256), nn.Conv2d(256, 512, 1, 2), *block(512))


def log_mel(x, bands):
    window = torch.hann_window(400, device=x.device)
    spectrum = torch.stft(x, 400, 160, window=window, return_complex=False)
    return bands(spectrum.square().sum(-1).transpose(1, 2)).abs().clamp(min=1e-10).log()


def whole(x, network):
    return network(x)


def sample(x, grid):
    return F.grid_sample(x, grid.tanh(), align_corners=False)


# Whole workloads, of the kinds that real models spend their time in.
WORKLOADS = {
    "retrieval": of(
        lambda x, scores: scores(x).topk(100),
        (16, 384),
        parts=[partial(nn.Linear, 384, 250_000, bias=False)],
    ),
    "nucleus": of(lambda x: x.softmax(-1).sort(descending=True)[0].cumsum(-1), (8, 128_256)),
    "lstm": layer(nn.LSTM, (512, 512, 2), (128, 32, 512)),
    "gru": layer(nn.GRU, (256, 256, 2), (200, 1, 256), bidirectional=True),
    "grouped": of(whole, (1, 256, 56, 56), parts=[grouped_network]),
    "volume": of(whole, (1, 4, 16, 56, 56), parts=[volume_network]),
    "style": of(whole, (1, 3, 360, 640), parts=[style_network]),
    "bags": of(
        lambda ids, table: table(ids).sum(2),
        Ids(500_000, (2048, 26, 20)),
        parts=[partial(nn.Embedding, 500_000, 64)],
    ),
    "grid_sample": of(sample, (4, 64, 256, 256), (4, 256, 256, 2)),
    "log_mel": of(log_mel, (8, 480_000), parts=[partial(nn.Linear, 201, 80, bias=False)]),
}

ROWS = {"long": (1, 1 << 21), "short": (1 << 17, 10), "odd": (1021, 1013)}
ALONG_ROWS = {
    "topk": lambda x: x.topk(5),
    "sort": lambda x: x.sort(),
    "cumsum": lambda x: x.cumsum(-1),
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "layer_norm": lambda x: F.layer_norm(x, [int(x.shape[-1])]),
    "sum": lambda x: x.sum(-1),
    "max": lambda x: x.amax(-1),
    "argmax": lambda x: x.argmax(-1),
}
SQUARE, IMAGE = (1021, 1013), (2, 64, 112, 112)
SWEEP = {
    **{f"{a}/{b}": of(f, shape) for a, f in ALONG_ROWS.items() for b, shape in ROWS.items()},
    **{
        f"{name}/symbolic": of(ALONG_ROWS[name], (64, 16_384), symbolic=(0, 1))
        for name in ("topk", "cumsum", "softmax", "sum", "argmax")
    },
    "sum/columns": of(lambda x: x.sum(0), SQUARE),
    "sum/all": of(torch.sum, SQUARE),
    "argmax/channels": of(lambda x: x.argmax(1), (1, 21, 256, 256)),
    "softmax/channels": of(lambda x: x.softmax(1), (1, 21, 256, 256)),
    "cumsum/columns": of(lambda x: x.cumsum(0), SQUARE),
    **{
        f"{f.__name__}/odd": of(f, SQUARE)
        for f in (torch.exp, torch.sin, F.gelu, F.softplus, F.mish, torch.nonzero)
    },
    "log/odd": of(lambda x: x.abs().log(), SQUARE),
    "pow/odd": of(lambda x: x.abs() ** 0.45, SQUARE),
    "add/broadcast": of(torch.add, SQUARE, (1021, 1)),
    "transpose/odd": of(lambda x: x.T.contiguous(), SQUARE),
    "concat/short": of(lambda x, y: torch.cat([x, y], 1), (1 << 16, 5), (1 << 16, 11)),
    "concat/interleaved": of(lambda x, y: torch.stack([x, y], -1), SQUARE, SQUARE),
    "shuffle/channels": of(
        lambda x: x.view(4, 2, 58, 28, 28).transpose(1, 2).flatten(1, 2), (4, 116, 28, 28)
    ),
    "pad/reflect": of(lambda x: F.pad(x, [3] * 4, "reflect"), IMAGE),
    "pixel_shuffle/image": of(lambda x: F.pixel_shuffle(x, 2), IMAGE),
    "gather/rows": of(lambda x, ids: x[ids], (50_000, 127), Ids(50_000, (8192,))),
    "gather/elements": of(lambda x, ids: x.gather(1, ids), SQUARE, Ids(1013, SQUARE)),
    "scatter_add/rows": of(
        lambda x, ids: x.new_zeros(4096, 64).scatter_add(0, ids[:, None].expand(-1, 64), x),
        (32_768, 64),
        Ids(4096, (32_768,)),
    ),
    **{
        f"resize/{mode}": of(partial(F.interpolate, scale_factor=2, mode=mode), IMAGE)
        for mode in ("nearest", "bilinear", "bicubic")
    },
    "grid_sample/rgb": of(sample, (1, 3, 512, 512), (1, 512, 512, 2)),
    "resize/adaptive": layer(nn.AdaptiveAvgPool2d, (7,), IMAGE),
    "unfold/image": layer(nn.Unfold, (3,), (1, 32, 64, 64), padding=1),
    "fold/image": layer(nn.Fold, ((64, 64), 3), (1, 288, 4096), padding=1),
    "lrn/image": layer(nn.LocalResponseNorm, (5,), IMAGE),
    "layer_norm/channels": of(
        lambda x: F.layer_norm(x.permute(0, 2, 3, 1), [64]).permute(0, 3, 1, 2), IMAGE
    ),
    "normalize/channels": of(F.normalize, IMAGE),
    "variance/odd": of(lambda x: x.var(-1), SQUARE),
    "logsumexp/odd": of(lambda x: x.logsumexp(-1), SQUARE),
    "prod/odd": of(lambda x: (1 + x / 100).prod(-1), SQUARE),
    "any/odd": of(lambda x: (x > 3).any(-1), SQUARE),
    "topk/channels": of(lambda x: x.topk(3, 1), (1, 21, 256, 256)),
    "distances/all": of(lambda x, y: (x[:, None] - y).abs().sum(-1), (512, 64), (700, 64)),
    **{f"{f.__name__}/odd": of(f, SQUARE) for f in (torch.atan, torch.tan, torch.triu)},
    "fmod/odd": of(lambda x: torch.fmod(x, 0.3), SQUARE),
    "roll/image": of(lambda x: x.roll((3, 3), (2, 3)), IMAGE),
    "flip/image": of(lambda x: x.flip(3), IMAGE),
    "slice/strided": of(lambda x: x[..., ::2, 1::2].clone(), IMAGE),
    "tile/short": of(lambda x: x.repeat(1, 7), (1 << 15, 5)),
    "one_hot/rows": of(lambda ids: F.one_hot(ids, 101).float(), Ids(101, (10_000,))),
    "masked_select/odd": of(lambda x: x[x > 0], SQUARE),
    "index_put/rows": of(
        lambda x, new: x.index_put((torch.arange(4096, device=x.device) * 7,), new),
        (30_000, 64),
        (4096, 64),
    ),
    "conv/dilated": layer(nn.Conv2d, (64, 64, 3), (1, 64, 65, 65), padding=12, dilation=12),
    "conv/transposed_volume": layer(nn.ConvTranspose3d, (32, 16, 2, 2), (1, 32, 16, 28, 28)),
    "conv/depthwise_line": layer(nn.Conv1d, (512, 512, 31), (1, 512, 500), padding=15, groups=512),
    "max_pool/image": layer(nn.MaxPool2d, (3, 2, 1), IMAGE),
    "max_pool/line": layer(nn.MaxPool1d, (4,), (8, 64, 4000)),
    "avg_pool/volume": layer(nn.AvgPool3d, (2,), (1, 32, 32, 56, 56)),
    "instance_norm/image": layer(trained(nn.InstanceNorm2d), (64,), IMAGE, affine=True),
    "group_norm/image": layer(trained(nn.GroupNorm), (8, 64), IMAGE),
    "conv/line": layer(nn.Conv1d, (128, 128, 7), (1, 128, 4001), dilation=3),
    "conv/depthwise": layer(nn.Conv2d, (64, 64, 7), IMAGE, padding=3, groups=64),
    "conv/depthwise_multiple": layer(
        nn.Conv2d, (32, 128, 3), (1, 32, 112, 112), padding=1, groups=32
    ),
    "conv/depthwise_volume": layer(
        nn.Conv3d, (48, 48, 3), (1, 48, 16, 40, 40), padding=1, groups=48
    ),
    "conv/grouped": layer(nn.Conv2d, (128, 128, 3), (1, 128, 56, 56), padding=1, groups=32),
    "conv/volume": layer(nn.Conv3d, (32, 32, 3), (1, 32, 16, 28, 28), padding=1),
    "conv/transposed": layer(nn.ConvTranspose2d, (64, 32, 4, 2, 1), (1, 64, 56, 56)),
    "conv/transposed_line": layer(nn.ConvTranspose1d, (256, 128, 16, 8, 4), (1, 256, 200)),
    "matmul/vector": layer(nn.Linear, (2048, 2048), (1, 2048)),
    "matmul/one_column": layer(nn.Linear, (512, 1), (4096, 512)),
    "matmul/deep": of(torch.matmul, (16, 100_000), (100_000, 16)),
    "matmul/einsum": of(partial(torch.einsum, "bchw,bnc->bnhw"), (1, 256, 64, 64), (1, 100, 256)),
    "matmul/small_batches": of(torch.matmul, (8192, 4, 4), (8192, 4, 4)),
    "attention/causal": of(
        partial(F.scaled_dot_product_attention, is_causal=True), *[(2, 8, 1024, 64)] * 3
    ),
    "attention/short": of(F.scaled_dot_product_attention, *[(64, 6, 49, 32)] * 3),
    "attention/one_query": of(
        F.scaled_dot_product_attention, (1, 12, 1, 64), *[(1, 12, 1500, 64)] * 2
    ),
    "attention/shared_heads": of(
        lambda q, *others: F.scaled_dot_product_attention(
            q, *(x.repeat_interleave(4, 1) for x in others)
        ),
        (1, 16, 1, 64),
        *[(1, 4, 2000, 64)] * 2,
    ),
    "lstm/one_step": layer(nn.LSTM, (128, 128), (1, 1, 128)),
    "lstm/odd": layer(nn.LSTM, (77, 150), (61, 5, 77), bidirectional=True),
    "lstm/symbolic": layer(nn.LSTM, (256, 256), (100, 8, 256), symbolic=(0, 1)),
    "gru/batch": layer(nn.GRU, (64, 64), (50, 512, 64)),
    "rnn/long": layer(nn.RNN, (32, 32), (5000, 1, 32)),
}
CASES = WORKLOADS | SWEEP
