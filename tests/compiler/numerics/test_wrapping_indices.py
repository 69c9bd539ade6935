"""LLVM's loop vectorizer reads past a table that is indexed by `i % 2**k`: see `divisions.py`."""

import pytest
import torch

from tests.compiler.frontends.models import agrees_with_eager


@pytest.mark.parametrize(("heads", "depth"), [(6, 4), (8, 4), (4, 8), (3, 16)])
def test_a_rotary_embedding_with_small_heads(tmp_path, heads, depth):
    cos, sin = torch.randn(32, depth), torch.randn(32, depth)

    def rotate(x):
        q = x.view(2, 32, heads, depth).transpose(1, 2)
        turned = torch.cat((-q[..., depth // 2 :], q[..., : depth // 2]), -1)
        return (q * cos + turned * sin).transpose(1, 2).flatten(2)

    agrees_with_eager(tmp_path, rotate, torch.randn(2, 32, heads * depth))
