"""The chunked loss against torch's own."""

import pytest
import torch
import torch.nn.functional as F

from recipes.common.fused import cross_entropy as loss


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.03), (torch.float16, 0.005)]
)
def test_loss_and_gradients_over_several_chunks_of_tokens_and_words(dtype, tolerance, monkeypatch):
    monkeypatch.setattr(loss, "CPU_CHUNK_LOGITS", 1)
    monkeypatch.setattr(loss, "product_dtype", lambda dtype, _: dtype)  # as on a GPU
    inputs = torch.randn(150, 8, requires_grad=True), torch.randn(2500, 8, requires_grad=True)
    targets = torch.randint(2500, (150,))
    ours = loss.cross_entropy(*inputs, targets, dtype, summed=True)
    plain = F.cross_entropy(F.linear(*inputs), targets, reduction="sum")
    for got, expected in zip(*([total, *torch.autograd.grad(total, inputs)] for total in (ours, plain)), strict=True):
        assert (got - expected).norm() <= tolerance * expected.norm()
