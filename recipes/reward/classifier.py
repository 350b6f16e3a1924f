"""Any Hugging Face one-label classifier as a reward model, so that published models can be compared."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
lazy from transformers import AutoModelForSequenceClassification

from launcher.errors import UserError
from launcher.settings.base import Precision
from recipes.common.feedback.encoding import RowEncoder
from recipes.common.model.backbone import Backbone
from recipes.common.model.base_model import find_base_model
from recipes.common.model.loading import BackboneSpec, load_pretrained
from recipes.common.packing.trees import pad
from recipes.common.rewards.readout import Readout
from recipes.common.settings import ModelSettings
from recipes.common.text.encoder import Encoder, load_tokenizer
from recipes.reward.network import HeadOnBackbone


class PairEncoder(Encoder):
    """Encoder models such as DeBERTa take [CLS] prompt [SEP] answer [SEP]. As a chat template, that is cut alike."""

    def __init__(self, tokenizer: Any) -> None:
        tokenizer.eos_token = tokenizer.sep_token
        tokenizer.chat_template = (
            "{{ cls_token }}{{ messages[:-1] | map(attribute='content') | join('\\n\\n') }}"
            "{{ sep_token }}{{ messages[-1]['content'] }}{{ sep_token }}"
        )
        super().__init__(tokenizer)


@dataclass(frozen=True)
class StockClassifier:
    """Runs the model's own forward pass and pooling."""

    model: Any
    spec: BackboneSpec
    separator: int | None  # after the first one, an encoder's second segment begins

    @property
    def readout(self) -> Readout:
        """Its score stands in for features, under a layer that no model has."""
        return Readout((0,))

    @property
    def weight_AH(self) -> Tensor:
        return torch.ones(1, 1)

    def features(self, readout: Readout, texts: Sequence[np.ndarray], reads: Sequence[np.ndarray]) -> Tensor:
        return self(texts, reads)[:, None].expand(-1, len(readout.channels), -1)

    def __call__(self, texts: Sequence[np.ndarray], reads: Sequence[np.ndarray]) -> Tensor:
        if any(len(positions) > 1 for positions in reads):
            raise UserError("This classifier gives one score per text, so it cannot judge steps.")
        # A decoder's pooling goes by pad ids, and is only safe on one text at a time.
        batches = [texts] if self.separator is not None else [[text] for text in texts]
        return torch.cat([self._logits(batch) for batch in batches]).float()

    def _logits(self, texts: Sequence[np.ndarray]) -> Tensor:
        tokens, mask, _ = pad(texts, max(map(len, texts)))
        inputs = {"input_ids": np.where(mask, tokens, self.model.config.pad_token_id or 0), "attention_mask": mask}
        if getattr(self.model.config, "type_vocab_size", 0) > 1:
            separators = tokens == self.separator
            inputs["token_type_ids"] = (separators.cumsum(1) - separators) > 0
        return self.model(**{k: torch.from_numpy(v).long().to(self.model.device) for k, v in inputs.items()}).logits


type Network = HeadOnBackbone | StockClassifier


def load_classifier(
    name: str, device: torch.device, precision: Precision, max_length: int | None, cache_dir: Path
) -> tuple[Network, RowEncoder]:
    base = find_base_model(name, None, cache_dir)
    if base.config.num_labels != 1 or "ForSequenceClassification" not in str(base.config.architectures):
        raise UserError(f"{name} is neither a run nor a one-label sequence classifier. Name one of those.")
    spec, tokenizer = BackboneSpec(base, precision), load_tokenizer(base, ModelSettings())
    model = load_pretrained(AutoModelForSequenceClassification, base, device, dtype=spec.dtype).requires_grad_(False)
    is_encoder = bool(tokenizer.cls_token and tokenizer.sep_token and not tokenizer.chat_template)
    encoder = PairEncoder(tokenizer) if is_encoder else Encoder(tokenizer)
    limit = base.max_length(max_length, min(4096, tokenizer.model_max_length))
    rows = RowEncoder(encoder, limit, base.text_config.vocab_size)
    if base.packs:
        backbone = partial(Backbone, spec, device, model.base_model)
        return HeadOnBackbone(backbone, spec, model.score.weight.float(), Readout((base.layers,))), rows
    if not is_encoder:
        model.config.get_text_config().pad_token_id = None
    return StockClassifier(model, spec, tokenizer.sep_token_id if is_encoder else None), rows
