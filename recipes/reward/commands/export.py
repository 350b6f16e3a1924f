"""The `export` command: a stock classifier that gives the run's scores without this package."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
lazy from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from launcher import console
from launcher.errors import UserError
from launcher.runtime.world import DTYPES, World
from launcher.storage import atomic
from recipes.common.feedback.records import Steps, Text
from recipes.common.model.exporting import check_export_target, pushing, stock_config, write_card, write_stock_model
from recipes.common.model.saved import SavedModel
from recipes.common.settings import ExportSettings
from recipes.common.text.encoder import Encoder
from recipes.common.text.messages import Chat, message
from recipes.reward.model import RewardModel
from recipes.reward.network import HeadOnBackbone, RewardRecord

PAD_TOKEN = "<|reward_pad|>"
CHECK_ROWS = (
    ("Name a prime number.", "Seven."),
    (
        "How do I keep bread fresh?",
        "Wrap it in cloth, keep it out of the fridge, and freeze what you will not eat soon.",
    ),
    ("What is the capital of Peru?", "I have no idea."),
)


@pushing
def export(settings: ExportSettings, world: World) -> None:
    check_export_target(settings.folder)
    saved = SavedModel.of(settings.run, RewardRecord)
    if saved.details.pooled_layers:
        raise UserError(
            f"{settings.run} reads the mean over the answer, which a stock classifier cannot. "
            "Train again with --model.pooling last; its features are cached already."
        )
    model = RewardModel.load(
        settings.run, world.device, base=settings.base, cache_dir=settings.cache_dir, plan=world.plan
    )
    assert isinstance(model.network, HeadOnBackbone)
    backbone, encoder, dtype = model.network.backbone, model.rows.encoder, DTYPES[settings.dtype]
    auto_class = AutoModelForTokenClassification if model.scores_steps else AutoModelForSequenceClassification
    config, state = stock_config(backbone), backbone.merged_state(dtype)
    labels = model.attributes if len(model.attributes) > 1 else ["reward"]
    head = model.network.weight_AH.cpu() * (1.0 if len(labels) > 1 else model.objective.weights_A)
    config.id2label, config.label2id = dict(enumerate(labels)), {label: n for n, label in enumerate(labels)}
    config.problem_type = "regression"  # so that a pipeline applies no sigmoid
    table = next(n for n, module in backbone.model.named_modules() if module is backbone.model.get_input_embeddings())
    _give_safe_padding(encoder, config, state, f"{table}.weight")

    def full_state(stock: Any) -> dict[str, Tensor]:
        heads = [(name, part) for name, part in stock.named_children() if isinstance(part, torch.nn.Linear)]
        if len(heads) != 1:
            raise UserError(f"{type(stock).__name__} has no plain linear head, so it cannot hold this model.")
        name, layer = heads[0]
        bias = {} if layer.bias is None else {f"{name}.bias": torch.zeros(len(labels), dtype=dtype)}
        inner = {f"{stock.base_model_prefix}.{key}": value for key, value in state.items()}
        return inner | bias | {f"{name}.weight": head.to(dtype)}

    with atomic(settings.folder) as draft:
        write_stock_model(draft, auto_class, config, full_state, encoder, backbone.spec.base.trust_remote_code)
        stock = auto_class.from_pretrained(
            draft, use_kernels=False, trust_remote_code=backbone.spec.base.trust_remote_code
        )
        drift = _drift(model, stock)
        card = Path(__file__).parent / "model_card.md.jinja"
        write_card(draft, card, saved, settings, labels=labels, drift=drift)
    console.say(f"Exported to {settings.folder}, as {type(stock).__name__} in {settings.dtype}.")
    console.say(
        f"Largest drift on sample rows: {drift:.2g}; the training rewards' spread is {saved.details.reward_std:.2g}."
    )


def _give_safe_padding(encoder: Encoder, config: Any, state: dict[str, Tensor], table: str) -> None:
    """A stock classifier reads the last token that is not the pad token, so that must be one no text ends with."""
    tokenizer = encoder.tokenizer
    if tokenizer.pad_token_id in (None, encoder.end_id, encoder.end_of_turn_id, tokenizer.unk_token_id):
        tokenizer.add_special_tokens({"pad_token": PAD_TOKEN})
    missing = len(tokenizer) - len(state[table])
    if missing > 0:
        state[table] = torch.cat([state[table], state[table].new_zeros(missing, state[table].shape[1])])
    tokenizer.padding_side = "right"
    config.pad_token_id = config.get_text_config().pad_token_id = tokenizer.pad_token_id
    config.get_text_config().vocab_size = len(state[table])


@torch.no_grad()
def _drift(model: RewardModel, stock: Any) -> float:
    """The largest difference between the run's outputs and the export's, in one padded batch."""
    texts: list[Text] = [
        Steps(Chat([message("user", prompt)]), [answer])
        if model.scores_steps
        else Chat([message("user", prompt), message("assistant", answer)])
        for prompt, answer in CHECK_ROWS
    ]
    encoded = model.encode(texts)
    batch = model.rows.encoder.tokenizer.pad({"input_ids": [e.ids.tolist() for e in encoded]}, return_tensors="pt")
    logits, ours = stock(**batch).logits.float(), torch.cat(model.outputs(encoded))
    if model.scores_steps:
        logits = torch.cat([row[text.reads] for row, text in zip(logits, encoded, strict=True)])
    return float((logits - (ours if ours.shape[1] > 1 else ours * model.objective.weights_A)).abs().max())
