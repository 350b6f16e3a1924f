"""How likely a language model finds the next tokens."""

import torch.nn.functional as F
from torch import Tensor

from recipes.common.fused.cross_entropy import cross_entropy
from recipes.common.model.backbone import Backbone, Batch, DividedBatch
from recipes.common.model.base_model import BaseModel


def most_tokens(base: BaseModel, length: int) -> int | None:
    """A model that must compute its own logits gets one block's worth of tokens a pass."""
    return None if base.has_plain_logits else length


def token_losses(backbone: Backbone, batch: Batch | DividedBatch, targets_T: Tensor, *, summed: bool = False) -> Tensor:
    """Minus the log-probability of each read's target. Their sum takes less work, if the output table trains."""
    if not backbone.spec.base.has_plain_logits:
        return F.cross_entropy(backbone(batch, logits=True).float(), targets_T, reduction="sum" if summed else "none")
    hidden_TH, scaling = backbone(batch), getattr(backbone.spec.base.config, "logits_scaling", 1)
    head = backbone.model.get_output_embeddings()  # if sharded, its weight is whole only after the forward pass
    rows = head.refreshed_rows() if backbone.spec.trained_tokens else None
    hidden_TH = hidden_TH if scaling == 1 else hidden_TH / scaling
    return cross_entropy(hidden_TH, head.weight, targets_T, backbone.spec.dtype, rows, summed=summed)
