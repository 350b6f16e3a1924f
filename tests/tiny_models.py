"""Small random models and tokenizers, built here so that no test downloads anything."""

import functools

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from recipes.common.feedback.load import SAMPLE

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}{{ eos_token }}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant{{ '\n' }}{% endif %}"
)
VOCABULARY = 500
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
EXTRAS = {
    "mistral": {"sliding_window": 8},
    "qwen3": {"head_dim": 8},
    "gemma": {"head_dim": 8},
    "gemma2": {"head_dim": 8, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 2.0},
    "gemma3_text": {"head_dim": 8, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "mixtral": {"num_local_experts": 4, "sliding_window": 8},
    "granitemoe": {"num_local_experts": 4, "attention_multiplier": 0.2},
    "granite": {
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.5,
        "embedding_multiplier": 3.0,
        "logits_scaling": 4.0,
    },
    "olmo3": {"sliding_window": 8},
    "smollm3": {"no_rope_layer_interval": 2},
    "olmoe": EXPERTS,
    "qwen2_moe": EXPERTS | {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 32},
    "qwen3_moe": EXPERTS | {"moe_intermediate_size": 16, "head_dim": 8},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32},
}


@functools.cache
def _trained(metaspace):
    tokenizer = Tokenizer(models.BPE())
    if metaspace:  # as SentencePiece does it: a space in front, and no split into words
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first", split=False)
        alphabet = list("天気今日は\n")
    else:
        tokenizer.pre_tokenizer, tokenizer.decoder = (
            pre_tokenizers.ByteLevel(add_prefix_space=False),
            decoders.ByteLevel(),
        )
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    special = ["<s>", "</s>", "<|turn|>"]
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train([str(SAMPLE)], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer.to_str()


def build_tokenizer(template=TEMPLATE, metaspace=False, **special):
    """It adds a BOS, as its template does too, and has no pad token."""
    backend, special = Tokenizer.from_str(_trained(metaspace)), {"bos_token": "<s>", "eos_token": "</s>"} | special
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special)


def build_model(folder, kind, template=TEMPLATE, eos_token="</s>", pad_token=None, seed=0, hidden=32):
    shape = {"hidden_size": hidden, "intermediate_size": 2 * hidden, "num_hidden_layers": 4, "num_attention_heads": 4}
    shape |= {"num_key_value_heads": 2, "max_position_embeddings": 256, "vocab_size": VOCABULARY}
    ids = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, initializer_range=0.2, **shape | ids | EXTRAS.get(kind, {}))
    model = AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if weight.ndim == 1:  # norms of all ones and biases of all zeros would hide mistakes
            weight.data += 0.1 * torch.randn_like(weight) * ("norm" in name or "bias" in name)
    model.save_pretrained(folder)
    build_tokenizer(template, eos_token=eos_token, pad_token=pad_token).save_pretrained(folder)
    return folder
