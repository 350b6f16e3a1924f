"""Training a few rows of frozen embedding tables, such as an end token's that pre-training never saw.

The rows are written into the table before each use, so every product is the usual one, and only their gradient is
added. peft's own wrapper would copy the whole table in each pass, and make a gradient of that size.
"""

from typing import Any

import torch
from torch import Tensor, nn

ROWS = "trained_rows"


class WithTrainedRows(nn.Module):
    token_ids: Tensor
    trained_rows: nn.Parameter  # tied tables share it

    def refreshed_rows(self: Any) -> tuple[Tensor, Tensor]:
        """The ids, and zeros whose gradient goes to the rows."""
        self.weight.data[self.token_ids] = self.trained_rows.detach().to(self.weight.dtype)
        return self.token_ids, self.trained_rows - self.trained_rows.detach()

    def forward(self, x: Tensor) -> Tensor:
        ids, zeros_KH = self.refreshed_rows()
        output = super().forward(x)
        if not torch.is_grad_enabled():
            return output
        if x.is_floating_point():  # the output table
            return output.index_add(-1, ids, (x.float() @ zeros_KH.T).to(output.dtype))
        return output + ((x[..., None] == ids).float() @ zeros_KH * getattr(self, "embed_scale", 1)).to(output.dtype)
