"""The GPU benchmark's models in plain PyTorch, without the blocks that only repeat a kernel.

A kernel's key depends on its shapes and operators, not on its weights or its place in a model.
"""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.gpu.workloads import TOKENS

WIDTH, HEADS = 768, 12


class Apply(nn.Module):
    """`function` of the input and of `parts`, which are modules or parameters."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ParameterList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def residual(*layers, input_first=False):
    """The order of a sum is part of a kernel's key."""
    body = nn.Sequential(*layers)
    return Apply(lambda x, body: x + body(x) if input_first else body(x) + x, body)


def conv(inputs, outputs, window=1, stride=1, groups=1):
    """With its batch norm already folded into a bias, which halves the time to export."""
    return nn.Conv2d(inputs, outputs, window, stride, window // 2, groups=groups)


def stem(outputs, window):
    """The first layer keeps its batch norm, so that the compiler's own folding is covered."""
    return nn.Conv2d(3, outputs, window, 2, window // 2, bias=False), nn.BatchNorm2d(outputs)


def classifier(channels):
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)


def resnet50():
    def bottleneck(inputs, width, stride):
        first, second = conv(inputs, width), conv(width, width, 3, stride)
        body = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), conv(width, 4 * width))
        shortcut = nn.Identity() if inputs == 4 * width else conv(inputs, 4 * width, 1, stride)
        return Apply(lambda x, body, shortcut: (body(x) + shortcut(x)).relu(), body, shortcut)

    layers = [*stem(64, 7), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    for inputs, width, stride in (64, 64, 1), (256, 128, 2), (512, 256, 2), (1024, 512, 2):
        layers += [bottleneck(inputs, width, stride), bottleneck(4 * width, width, 1)]
    return nn.Sequential(*layers, *classifier(2048))


def inverted_residuals(activation, stages, excites):
    """A stage is its expansion, window, stride, channels and number of blocks."""
    layers, inputs = [*stem(32, 3), activation()], 32
    for expansion, window, stride, outputs, blocks in stages:
        for block in range(blocks):
            wide, narrow = inputs * expansion, inputs // 4
            body = [conv(inputs, wide), activation()] if expansion > 1 else []
            body += [conv(wide, wide, window, 1 if block else stride, wide), activation()]
            if excites:
                gate = nn.AdaptiveAvgPool2d(1), nn.Conv2d(wide, narrow, 1), activation()
                gate += nn.Conv2d(narrow, wide, 1), nn.Sigmoid()
                body.append(Apply(lambda x, gate: gate(x) * x, nn.Sequential(*gate)))
            body.append(conv(wide, outputs))
            layers += [residual(*body, input_first=not excites)] if block else body
            inputs = outputs
    return nn.Sequential(*layers, conv(inputs, 1280), activation(), *classifier(1280))


def mobilenet_v2():
    stages = [(1, 3, 1, 16, 1), (6, 3, 2, 24, 2), (6, 3, 2, 32, 2), (6, 3, 2, 64, 2)]
    stages += [(6, 3, 1, 96, 2), (6, 3, 2, 160, 2), (6, 3, 1, 320, 1)]
    return inverted_residuals(nn.ReLU6, stages, excites=False)


def efficientnet_b0():
    stages = [(1, 3, 1, 16, 1), (6, 3, 2, 24, 2), (6, 5, 2, 40, 2), (6, 3, 2, 80, 2)]
    stages += [(6, 5, 1, 112, 2), (6, 5, 2, 192, 2), (6, 3, 1, 320, 1)]
    return inverted_residuals(nn.SiLU, stages, excites=True)


def perceptron(width, approximate="none"):
    return nn.Linear(width, 4 * width), nn.GELU(approximate), nn.Linear(4 * width, width)


def convnext_tiny():
    def channels_last(width, *layers):
        body = nn.Sequential(nn.LayerNorm(width, 1e-6), *layers)
        return Apply(lambda x, body: body(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), body)

    def block(width):
        window = conv(width, width, 7, groups=width)
        scale = Apply(lambda x, scale: scale * x, nn.Parameter(torch.empty(width, 1, 1)))
        return residual(window, channels_last(width, *perceptron(width)), scale)

    layers = [nn.Conv2d(3, 96, 4, 4), channels_last(96)]
    for width in (96, 192, 384):
        layers += [block(width), channels_last(width), nn.Conv2d(width, 2 * width, 2, 2)]
    layers += [block(768), block(768)]
    pool, *head = classifier(768)
    return nn.Sequential(*layers, pool, channels_last(768), *head)


def vit_b_16():
    def embed(image, patches, token, positions):
        tokens = patches(image).reshape(1, WIDTH, 196).permute(0, 2, 1)
        return torch.cat([token, tokens], 1) + positions

    def attend(x, attention):
        return attention(x, x, x, need_weights=False)[0]

    token, positions = (nn.Parameter(torch.empty(1, count, WIDTH)) for count in (1, 197))
    attention = Apply(attend, nn.MultiheadAttention(WIDTH, HEADS, batch_first=True))
    return nn.Sequential(
        Apply(embed, nn.Conv2d(3, WIDTH, 16, 16), token, positions),
        residual(nn.LayerNorm(WIDTH, 1e-6), attention),
        residual(nn.LayerNorm(WIDTH, 1e-6), *perceptron(WIDTH), input_first=True),
        nn.LayerNorm(WIDTH, 1e-6),
        Apply(lambda x: x[:, 0]),
        nn.Linear(WIDTH, 1000),
    )


def masked_attention(projections, mask, causal):
    batch, length = mask.shape
    rows = torch.arange(batch)[:, None, None, None]
    queries = torch.arange(length)[None, None, :, None]
    keys = torch.arange(length)[None, None, None, :]
    seen = (keys <= queries if causal else queries >= 0) & mask.bool()[rows, keys]
    heads = [each.view(batch, length, HEADS, -1).transpose(1, 2) for each in projections]
    mixed = functional.scaled_dot_product_attention(*heads, seen.expand(batch, -1, length, length))
    return mixed.transpose(1, 2).reshape(batch, length, WIDTH)


class Bert(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(count, WIDTH) for count in (30522, 2, 512))
        self.projections = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH, 1e-12) for _ in range(3))
        self.perceptron = residual(*perceptron(WIDTH))
        self.register_buffer("positions", torch.arange(512, device="cpu")[None])
        self.register_buffer("segments", torch.zeros_like(self.positions))

    def forward(self, ids, mask):
        words, segments, places = self.tables
        *inner, outer = self.projections
        positions = self.positions[:, : ids.shape[1]]
        kinds = self.segments.gather(1, positions).expand(ids.shape)
        x = self.norms[0](words(ids) + segments(kinds) + places(positions))
        mixed = masked_attention([layer(x) for layer in inner], mask, causal=False)
        return self.norms[2](self.perceptron(self.norms[1](outer(mixed) + x)))


class Gpt2(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50257, WIDTH), nn.Embedding(1024, WIDTH)
        self.inner, self.outer = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(3))
        self.perceptron = nn.Sequential(*perceptron(WIDTH, "tanh"))

    def forward(self, ids, mask):
        x = self.words(ids) + self.places(torch.arange(ids.shape[1])[None])
        projections = self.inner(self.norms[0](x)).split(WIDTH, 2)
        x = self.outer(masked_attention(projections, mask, causal=True)) + x
        x = x + self.perceptron(self.norms[1](x))
        return functional.linear(self.norms[2](x), self.words.weight)


MODELS = {
    "resnet50": resnet50,
    "mobilenet_v2": mobilenet_v2,
    "efficientnet_b0": efficientnet_b0,
    "convnext_tiny": convnext_tiny,
    "vit_b_16": vit_b_16,
    "bert": Bert,
    "gpt2": Gpt2,
}


def export(workload, path):
    """Writes the stand-in for one of the benchmark's workloads as a .pt2 file."""
    dtype = getattr(torch, workload.dtype)
    with torch.device("meta"):
        model = MODELS[workload.model]().eval()
    # One random row for each tensor: whole random matrices would take most of the time.
    generator = torch.Generator().manual_seed(0)
    state = {
        name: (torch.rand(tensor.shape[:1], generator=generator) + 0.5)
        .to(dtype if tensor.is_floating_point() else tensor.dtype)
        .view([*tensor.shape[:1], *[1] * (tensor.dim() - 1)])
        .expand(tensor.shape)
        .contiguous()
        for name, tensor in model.state_dict().items()
        if tensor.is_meta
    }
    model.load_state_dict(state, strict=False, assign=True)
    inputs, shapes = (torch.zeros(workload.batch, 3, 224, 224, dtype=dtype),), None
    if workload.model in ("bert", "gpt2"):
        size = (2 if workload.symbolic else workload.batch, TOKENS)
        inputs = torch.ones(size, dtype=torch.long), torch.ones(size, dtype=torch.long)
    if workload.symbolic:
        shapes = [{0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=512)}] * 2
    torch.export.save(torch.export.export(model, inputs, dynamic_shapes=shapes), path)
