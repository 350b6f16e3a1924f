"""The bytes that a model and a pass through it take on one device, calculated from the config.

The terms follow what the layers keep for the backward pass. They are exact for LLaMA's family and err on the high side
for other architectures.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from launcher.launch.plan import Plan
from recipes.common.fused.cross_entropy import GPU_CHUNK_LOGITS
from recipes.common.fused.install import LLAMA_FAMILY
from recipes.common.model.loading import BackboneSpec, empty_model
from recipes.common.packing.kernel_choice import uses_flash

PACKED_BYTES = frozendict({"8bit": 1.0, "4bit": 0.5})
SCALE_BYTES = frozendict({"4bit": 1 / 16})  # a parameter; never sharded


@dataclass(frozen=True)
class Counts:
    """Of parameters."""

    linear: int  # in the layers' linear modules, which can be quantised
    other: int  # the rest of the layers: norms and experts
    tables: int  # outside the layers
    adapter: int
    largest: int  # of the linear modules


@dataclass(frozen=True)
class Footprint:
    spec: BackboneSpec
    plan: Plan
    optimizer: str | None = None  # None if the model is only used

    @cached_property
    def counts(self) -> Counts:
        spec, rank = self.spec, self.spec.lora.rank * (self.spec.tuning == "lora")
        model: Any = empty_model(
            spec.auto_class, spec.base.cut_config(spec.layers), trust_remote_code=spec.base.trust_remote_code
        )
        tables = {table.weight for table in (model.get_input_embeddings(), model.get_output_embeddings()) if table}
        inner = {name: weight for name, weight in model.named_parameters() if weight not in tables}
        linear = {name: weight for name, weight in inner.items() if weight.ndim == 2}
        targets = [
            w
            for n, w in inner.items()
            if w.ndim > 1 and any(t == "all-linear" or f".{t}" in n for t in spec.lora.targets)
        ]
        adapter = sum(rank * w.shape[:-2].numel() * sum(w.shape[-2:]) * (w.ndim - 1) for w in targets)
        sizes = [weight.numel() for weight in linear.values()]
        other = sum(weight.numel() for weight in inner.values()) - sum(sizes)
        return Counts(sum(sizes), other, sum(table.numel() for table in tables), adapter, max(sizes, default=0))

    @property
    def parameters(self) -> int:
        return self.counts.linear + self.counts.other + self.counts.tables

    @property
    def layers(self) -> int:
        return self.spec.layers or self.spec.base.layers

    @property
    def _kept_share(self) -> float:
        """Of what is sharded, the share that stays on this device."""
        plan = self.plan
        return (
            1.0
            if not plan.shard
            else 0.0
            if plan.offload and plan.gpus
            else plan.replicas / (plan.processes * plan.machines)
        )

    @property
    def _whole_layer(self) -> float:
        """One layer's weights, as they are computed with."""
        size = self.spec.dtype.itemsize
        return (
            self.counts.linear * PACKED_BYTES.get(self.spec.quantization, size) + self.counts.other * size
        ) / self.layers

    @property
    def layer_weights(self) -> float:
        return self._whole_layer * self.spec.weight_dtype.itemsize / self.spec.dtype.itemsize

    @property
    def weights(self) -> float:
        counts, share = self.counts, self._kept_share
        tables = counts.tables * self.spec.weight_dtype.itemsize * (share if self.spec.tuning == "full" else 1)
        scales = counts.linear * SCALE_BYTES.get(self.spec.quantization, 0)
        return self.layer_weights * self.layers * share + tables + scales + 4 * counts.adapter

    @property
    def training(self) -> float:
        """Gradients and the optimizer's state."""
        trained = self.parameters * self._kept_share if self.spec.tuning == "full" else self.counts.adapter
        return trained * {None: 0, "adamw": 12}.get(self.optimizer, 6.1)

    @property
    def _widths(self) -> tuple[int, int, int, int]:
        """Of the hidden state, the queries, the keys and the MLP."""
        base, config = self.spec.base, self.spec.base.text_config
        queries, keys, width = base.heads
        wide = getattr(config, "intermediate_size", None) or getattr(config, "ffn_dim", None) or 4 * config.hidden_size
        if experts := base.experts_per_token:  # each also gets a copy of the hidden state, and gives one back
            wide = experts * (getattr(config, "moe_intermediate_size", wide) + config.hidden_size)
            wide += getattr(config, "shared_expert_intermediate_size", 0)
        return config.hidden_size, queries * width, keys * width, wide

    @property
    def _is_lean(self) -> bool:
        spec, family = self.spec, type(self.spec.base.config).__name__.removesuffix("Config")
        return family in LLAMA_FAMILY and spec.tuning != "full" and not (spec.plain or spec.base.experts_per_token)

    @property
    def _residual_size(self) -> int:
        return self.spec.dtype.itemsize if self.plan.shard else self.spec.weight_dtype.itemsize

    @property
    def per_key(self) -> int:
        """Attention gathers the keys and values along each branch's whole path."""
        _, queries, keys, _ = self._widths
        capability = min((gpu.capability or 7 for gpu in self.plan.gpus), default=8)
        grouped = self.spec.attention == "varlen" and uses_flash(self.spec.dtype, capability, self.spec.base.heads[2])
        return 2 * (keys if grouped else queries) * self.spec.dtype.itemsize

    @property
    def per_token(self) -> int:
        """What one layer keeps."""
        (hidden, queries, keys, wide), size = self._widths, self.spec.dtype.itemsize
        normed_heads = (queries + keys) * self.spec.base.config.model_type.startswith(("qwen3", "olmo", "gemma3"))
        if self._is_lean:
            return (
                size * (4 * hidden + 2 * queries + 2 * wide + normed_heads + 7 * self.spec.lora.rank)
                + 4 * self.spec.base.heads[0]
            )
        norms = 26 if self._residual_size > size else 8 + 4 * size
        return norms * hidden + size * (2 * queries + 4 * wide) + (4 + size) * normed_heads

    def activations(self, tokens: int, keys: int, recomputed: int = 0) -> float:
        """The most that a pass takes beyond weights and training state, with its first layers recomputed."""
        (hidden, queries, own_keys, wide), size = self._widths, self.spec.dtype.itemsize
        if self.optimizer is None or self.spec.tuning == "frozen":
            mlp = tokens * size * (4 * hidden + (2 if self._is_lean else 4) * wide)
            attention = tokens * size * (3 * hidden + 3 * queries + 3 * own_keys) + keys * self.per_key
            return max(mlp, attention, self._logits(tokens)) + self._passing_weights
        layer = tokens * self.per_token + keys * self.per_key + self._kept_weights
        # The backward pass of the MLP, or that of attention, which spells out every head's key gradients.
        attention = tokens * size * (5 * queries + hidden - 2 * wide) + keys * size * 2 * (queries + own_keys)
        working = max(tokens * size * (3 * wide + 2 * hidden), attention)
        at_the_top = (self.layers - recomputed) * layer + max(working, self._logits(tokens))
        peak = recomputed * tokens * hidden * self._residual_size + max(at_the_top, layer + working, 4 * self._table)
        return peak + self._passing_weights

    @property
    def _kept_weights(self) -> float:
        """Half-precision copies that a layer keeps, and experts with their adapter added."""
        spec, counts, size = self.spec, self.counts, self.spec.dtype.itemsize
        if spec.tuning == "full":
            return self._whole_layer * (size < self._residual_size)
        return (counts.adapter * (size < 4) + counts.other) * size / self.layers

    @property
    def _passing_weights(self) -> float:
        """Weights that are expanded or gathered for a while, and their gradients."""
        spec, plan, size, full = self.spec, self.plan, self.spec.dtype.itemsize, self.spec.tuning == "full"
        expanded = 2 * self.counts.largest * size * (spec.quantization != "none")
        experts = 2 * self.counts.other * size / self.layers * bool(self.optimizer)
        if not plan.shard:
            return expanded + experts + self.counts.largest * (4 + size) * bool(full and self.optimizer)
        gathered = (3 if plan.reshard else self.layers + 1) * self._whole_layer
        return expanded + experts + gathered + (self._table * (4 + size) + 7 * self._whole_layer if full else 0)

    @property
    def _table(self) -> int:
        """The parameters of one embedding table that trains."""
        config = self.spec.base.text_config
        return int(config.vocab_size * config.hidden_size) * bool(self.spec.tuning == "full" and self.optimizer)

    def _logits(self, tokens: int) -> float:
        if not self.spec.language_model:
            return 0
        config, size = self.spec.base.text_config, self.spec.dtype.itemsize
        gradient, logits = self._table * (4 if self.plan.shard else 4 + 2 * size), tokens * config.vocab_size
        if not self.spec.base.has_plain_logits:
            return gradient + logits * (12 + 3 * size)
        return gradient + min(logits, GPU_CHUNK_LOGITS) * (8 + size) + tokens * config.hidden_size * 3 * size
