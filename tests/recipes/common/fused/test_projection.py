import pytest
import torch
from torch import nn

from recipes.common.fused.projection import FEW_TOKENS, Projection, project


@pytest.mark.parametrize("tokens", [1, 2, 7, FEW_TOKENS, FEW_TOKENS + 1])
@pytest.mark.parametrize(("threads", "width"), [(1, 12), (2, 12), (4, 6), (2, 7)])
def test_a_weight_in_blocks_gives_the_plain_product_and_gradient(tokens, threads, width, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    torch.manual_seed(tokens)
    layer, x = nn.Linear(5, width).requires_grad_(False), torch.randn(tokens, 5, requires_grad=True)
    (ours,), plain = project([Projection(layer, torch.float32)], x), layer(x)
    assert ours.is_contiguous()
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (ours, plain)))
