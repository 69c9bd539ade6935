"""Each model exercises one kind of operator, and is compared with PyTorch running it eagerly."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.compiler.frontends.models import TARGETS, Function, agrees_with_eager

FREE = torch.export.Dim.DYNAMIC


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=TARGETS)
def agrees(request, tmp_path):
    return lambda *args, **kwargs: agrees_with_eager(
        tmp_path, *args, target=request.param, **kwargs
    )


def test_type_promotion(agrees):
    def model(x, n, small):
        return (n * 0.5, n / 4, small / 255, small + n, small * 3, n > 0.5, x + n,
                (x > 0) + (x > 1), (x > 0) * x, n // -3, n % -3,
                torch.div(n, 3, rounding_mode="trunc"), n**2, 2**n.abs(), small.sum(),
                (x > 0).sum(1), torch.where(x > 0, n, 0.5), n.float().mean(), x % 0.7,
                torch.cat([x, n]), n.clamp(-1.5, 2.5), x.double().exp(), 1 - small,
                n.sqrt())  # fmt: skip

    agrees(
        model,
        torch.randn(3, 4),
        torch.randint(-9, 9, (3, 4)),
        torch.randint(256, (3, 4), dtype=torch.uint8),
    )


def test_activations_and_special_functions(agrees):
    def model(x):
        return (F.mish(x), F.selu(x), F.celu(x, 2), F.softplus(x, 2, 1), F.logsigmoid(x), F.glu(x),
                F.hardshrink(x), F.softsign(x), F.hardswish(x), x.erfc(), x.expm1(), x.atan2(x + 1),
                x.round(decimals=1), x.frac(), x.sinc(), torch.logaddexp(x, -x),
                x.log().nan_to_num(), x.lerp(x * 2, 0.3), F.normalize(x),
                torch.isclose(x, x * 1.1, 0.2), x.log() != 0)  # fmt: skip

    agrees(model, torch.randn(3, 4) * 2)


def test_reductions_and_sorting(agrees):
    def model(x):
        return (x.std(1), torch.var_mean(x, 0), x.argmax(), x.min(1, True),
                x.norm(p=1, dim=1), x.prod(0), (x > 0).all(1), x.cumprod(1), x.cummax(0),
                x.median(1), x.round().sort(dim=1, descending=True, stable=True),
                x.topk(2, 0, largest=False), torch.bucketize(x, torch.tensor([-1.0, 0, 1])),
                torch.cdist(x, x + 1), x.log_softmax(0), torch.einsum("ij,kj,kl->il", x, x, x),
                torch.linalg.det(x[:, :3]), x.trace())  # fmt: skip

    agrees(model, torch.randn(3, 5))


def test_long_sorts_and_running_sums(agrees):
    agrees(
        lambda x: (x.argsort(stable=True), x.cumsum(1), x[0].nonzero()),
        torch.randint(-5, 5, (2, 2500)),
    )


def test_indexing(agrees):
    def model(x, i):
        return (x[i], x[:, i, i], x[i, :, i], x[..., -1], x[:, 1::2], x[x[:, 0, 0] > 0],
                x.flip(0, 2), x.roll(2, 1), x.unfold(2, 3, 2), x.diagonal(1, 1, 2), x.tril(-1),
                x.masked_select(x > 1), x.repeat_interleave(2, 1), i.repeat_interleave(i.abs()),
                F.one_hot(i.abs(), 5), x.take_along_dim(x.argsort(2), 2), i.abs().bincount(),
                i.unique(return_counts=True))  # fmt: skip

    agrees(model, torch.randn(4, 5, 6), torch.tensor([-1, 0, 2, -3, 2]))


def test_updates_in_place(agrees):
    def model(x, i):
        a, b, c, d = (x.clone() for _ in range(4))
        a[:, 1::2] *= 2
        a[-1] = 7
        a.transpose(0, 1)[2].add_(1)
        b[i[:2], :, i[1:]] = x[:2, :, 0]
        c[c > 0.5] = -1
        c[:, x[0, :, 0] > 0] += 1
        d.view(4, -1).relu_()
        d.diagonal(0, 1, 2).zero_()
        wide = i.abs().view(1, 1, 3).expand(3, 5, 3)
        return (a, b, c, d, x.index_add(1, i.abs(), x[:, :3]), x.index_fill(2, i, 3.0),
                x.index_put((i * 0,), x[:3], accumulate=True), x.scatter(2, wide, 1.5),
                x.scatter_reduce(2, wide, x, "amax", include_self=False),
                x.scatter_reduce(2, wide * 0, x, "mean"),
                x.masked_scatter(x > 0, x * 3))  # fmt: skip

    agrees(model, torch.randn(4, 5, 6), torch.tensor([-1, 0, 2]))


def test_convolutions_and_pools(agrees):
    def model(x, **layers):
        return (layers["up"](x), layers["same"](x), layers["line"](x[0]),
                layers["cube"](x[:, None]), F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
                F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
                F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
                F.max_pool1d(x[0], 2), F.adaptive_avg_pool2d(x, (3, 5)),
                F.adaptive_max_pool2d(x, (2, 3), True),
                F.fold(F.unfold(x, 3, padding=1, stride=2), (7, 8), 3, padding=1, stride=2),
                F.pixel_shuffle(x, 2), F.pad(x, (2, 1, 0, 3), "circular"),
                F.pad(x, (1, -2), value=3), F.local_response_norm(x, 3),
                F.instance_norm(x))  # fmt: skip

    layers = {
        "up": nn.ConvTranspose2d(4, 6, 3, (2, 3), 1, 1, groups=2, dilation=(2, 1)),
        "same": nn.Conv2d(4, 2, (2, 3), padding="same", dilation=(1, 2), padding_mode="reflect"),
        "line": nn.ConvTranspose1d(7, 3, 4, 2),
        "cube": nn.Conv3d(1, 2, 2, 2),
    }
    agrees(Function(model, **layers), torch.randn(2, 4, 7, 8))


def test_resizing_at_any_size(agrees):
    def model(x):
        grid = F.affine_grid(x[:, 0, :2, :3], [2, 1, 4, 5], False)
        return (F.interpolate(x, scale_factor=2), F.interpolate(x, (5, 11), mode="nearest-exact"),
                F.interpolate(x, scale_factor=1.5, mode="bilinear"),
                F.interpolate(x, (4, 9), mode="bicubic", align_corners=True),
                F.interpolate(x, (3, 4), mode="bilinear", antialias=True),
                F.grid_sample(x, grid, "bilinear", "reflection", False))  # fmt: skip

    agrees(
        model,
        torch.randn(2, 2, 7, 8),
        dynamic=[{2: FREE, 3: FREE}],
        others=[[torch.randn(2, 2, 13, 6)]],
    )


def test_complex_numbers_and_fourier_transforms(agrees):
    def model(x):
        z = torch.fft.rfft(x)
        window = torch.hann_window(16)
        return (z, torch.fft.irfft(z * 1j + 1, 1000), torch.fft.fft2(x[:, :6], norm="ortho").abs(),
                torch.stft(x[:, :80], 16, 4, window=window, return_complex=True),
                (z / (z.conj() + 2))[:, :5],
                torch.fft.ifft(torch.polar(x[:, :7].abs(), x[:, :7])).real)  # fmt: skip

    agrees(model, torch.randn(2, 1024) / 8)


def test_window_functions(agrees):
    def model(x):
        return (x * torch.hann_window(6, False), x * torch.hamming_window(6, True, 0.6, 0.3),
                x * torch.blackman_window(6), x * torch.hann_window(1))  # fmt: skip

    agrees(model, torch.randn(6))


def test_recurrent_layers(agrees):
    def model(x, lstm, gru, rnn, narrow):
        first = x[:, :, :2], x.mean().expand(2, 6, 5)
        return lstm(x), gru(x), rnn(x), narrow(x, first)

    layers = {
        "lstm": nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True),
        "narrow": nn.LSTM(3, 5, bidirectional=True, proj_size=2),
        "gru": nn.GRU(3, 5),
        "rnn": nn.RNN(3, 2, nonlinearity="relu", bias=False),
    }
    agrees(Function(model, **layers), torch.randn(2, 6, 3))


def test_attention_with_shared_heads_and_a_row_that_sees_nothing(agrees):
    def model(q, k, mask, layer):
        attend = F.scaled_dot_product_attention
        return attend(q, k, k, mask, enable_gqa=True), attend(q, q, q, is_causal=True), layer(q[0])

    mask = torch.rand(5, 7) > 0.3
    mask[2] = False
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    agrees(Function(model, layer=layer), torch.randn(2, 4, 5, 8), torch.randn(2, 2, 7, 8), mask)


def test_branches_and_loops(agrees):
    def model(x):
        chosen = torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos() * 2, [x])
        steps, grown = torch.while_loop(
            lambda n, y: y.abs().sum() < 500, lambda n, y: (n + 1, y * 1.5), [torch.tensor(0), x]
        )
        return chosen, steps, grown

    x = torch.rand(3, 4)
    agrees(model, x, dynamic=[{0: FREE}], others=[[-x], [torch.rand(9, 4) * 1000]])


def test_sizes_that_come_from_the_data(agrees):
    def model(x, lengths):
        longest = lengths.max().item()
        torch._check(longest >= 1)
        torch._check(longest <= 6)
        return x[:, :longest] * x.max().item(), torch.arange(longest), x[x > 100], x[x > 0].mean()

    x = torch.randn(2, 6)
    agrees(model, x, torch.tensor([2, 4]), others=[[x, torch.tensor([5, 1])]])


def test_linear_systems(agrees):
    def model(a, b):
        square, linalg = a @ a.mT + torch.eye(3), torch.linalg
        return (linalg.inv(a), a[0].inverse(), linalg.solve(a, b), linalg.solve(a, b[..., 0]),
                linalg.solve(a[0], b.mT, left=False), linalg.cholesky(square),
                linalg.cholesky(square, upper=True), linalg.solve_triangular(square, b, upper=True),
                linalg.solve_triangular(a, b, upper=False, unitriangular=True))  # fmt: skip

    def inputs(count):  # With zeros on the diagonal, rows must be swapped.
        cycle = torch.eye(3).roll(1, 0)
        return cycle * 3 + torch.rand(count, 3, 3) * (1 - torch.eye(3)), torch.randn(count, 3, 2)

    agrees(model, *inputs(4), dynamic=[{0: FREE}] * 2, others=[inputs(7)])


def test_embedding_bags_with_empty_bags_and_padding(agrees):
    def model(table, ids, offsets, factors):
        return (*[F.embedding_bag(ids, table, offsets, mode=m, padding_idx=p)
                  for m in ("sum", "mean", "max") for p in (None, 2)],
                F.embedding_bag(ids, table, offsets, mode="sum", per_sample_weights=factors),
                F.embedding_bag(ids, table, F.pad(offsets, (0, 1), value=9),
                                include_last_offset=True),
                F.embedding_bag(ids.view(3, 3), table))  # fmt: skip

    ids, offsets = torch.tensor([1, 2, 4, 2, 2, 0, 3, 3, 1]), torch.tensor([0, 3, 3, 5])
    agrees(model, torch.randn(5, 300), ids, offsets, torch.randn(9))


def test_counts_runs_and_rarer_products(agrees):
    def model(x, n):
        small, some = n.to(torch.int8), torch.tensor([0, 1, 1, 3])
        return (torch.histc(x, 5, -1, 1), torch.histc(n.float(), 3), x.logcumsumexp(1),
                x.masked_fill(n < 2, -torch.inf).logcumsumexp(1), F.pdist(x),
                torch.unique_consecutive(n, return_inverse=True, return_counts=True),
                torch.unique_consecutive(n[:, :1] > 0, dim=0), torch.nonzero_static(n, size=5),
                torch.nonzero_static(n > 1, size=30), x.index_reduce(0, some, x, "amax"),
                x.put(some * 5, x[0, :4], accumulate=True), torch._int_mm(small, small.T),
                F.bilinear(x, x[:, :2], x.view(2, 6, 2), x[0, :2]))  # fmt: skip

    agrees(model, torch.randn(4, 6), torch.randint(3, (4, 6)))


def test_rounding_for_quantization_aware_training(agrees):
    def model(x, scales, zeros):
        return (
            torch.fake_quantize_per_tensor_affine(x, 0.01, 3, -128, 127),
            torch.fake_quantize_per_channel_affine(x, scales, zeros, 1, 0, 255),
        )

    agrees(model, torch.randn(4, 3), torch.rand(3) / 20 + 0.01, torch.tensor([0, 90, 200]).int())
