"""The peers, as their users would run them: python peers.py FUNCTION OPTIONS_JSON"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
ON_GPU = torch.cuda.is_available()


def read(path: str, rows: int | None = None) -> Dataset:
    return Dataset.from_list([json.loads(line) for line in Path(path).read_text().splitlines()[:rows]])


def lora(task: str) -> LoraConfig:
    return LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type=task)


def arguments(options: dict[str, Any]) -> dict[str, Any]:
    micro = options["micro_batch"]
    return {
        "output_dir": options["folder"],
        "per_device_train_batch_size": micro,
        "gradient_accumulation_steps": options["batch_size"] // micro // int(os.environ.get("WORLD_SIZE", 1)),
        "ddp_find_unused_parameters": False,
        "activation_checkpointing": options.get("checkpointing", False),
        "num_train_epochs": options.get("epochs", 1),
        # On the CPU, half-precision weights without autocast are the faster way.
        "bf16": ON_GPU and options["precision"] == "bf16",
        "fp16": ON_GPU and options["precision"] == "fp16",
        "use_cpu": not ON_GPU,
        "use_liger_kernel": options.get("liger", False),
        "liger_kernel_config": {"fused_linear_cross_entropy": options.get("fused_loss", False)},
        "train_sampling_strategy": options.get("sampling", "random"),
        "remove_unused_columns": "sampling" not in options,  # the sampler needs `length`
        "save_strategy": "steps" if "save_every" in options else "no",
        "save_steps": options.get("save_every", 0),
        "report_to": "none",
        "disable_tqdm": True,
    }


def load(auto_class: Any, options: dict[str, Any], **extra: Any) -> Any:
    if options.get("quantization") == "8bit":
        extra["quantization_config"] = transformers.BitsAndBytesConfig(load_in_8bit=True)
    if options.get("quantization") == "4bit":
        extra["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=DTYPES[options["precision"]]
        )
    return auto_class.from_pretrained(options["model"], dtype=DTYPES[options["precision"]], **extra)


def timed(trainer: Any, checkpoint: str | None = None) -> dict[str, float]:
    return {"seconds": trainer.train(checkpoint).metrics["train_runtime"]}


def build_reward_trainer(options: dict[str, Any]) -> Any:
    from trl import RewardConfig, RewardTrainer

    model = load(transformers.AutoModelForSequenceClassification, options, num_labels=1)
    if options["head"] == "linear":
        model.base_model.requires_grad_(False)
        if ON_GPU:  # a loss scaler refuses half-precision trained weights
            model.score.float()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options["model"])
    # The rows hold the end token after every answer, and the classifier pools by the pad token.
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(options["pad_id"])
    model.config.pad_token_id = options["pad_id"]
    pairs = read(options["data"], options.get("rows"))
    if "sampling" in options:
        pairs = pairs.add_column("length", [max(len(row["chosen_ids"]), len(row["rejected_ids"])) for row in pairs])
    return RewardTrainer(
        model,
        RewardConfig(
            max_length=None, per_device_eval_batch_size=1, dataset_num_proc=options.get("workers"), **arguments(options)
        ),
        train_dataset=pairs,
        eval_dataset=read(options["validation"]) if "validation" in options else None,
        processing_class=tokenizer,
        peft_config=lora("SEQ_CLS") if options["head"] == "lora" else None,
    )


def reward_trainer(options: dict[str, Any]) -> dict[str, Any]:
    trainer = build_reward_trainer(options)
    result = timed(trainer, options.get("checkpoint"))
    if "validation" in options:
        trainer.evaluate()
        result["accuracy"] = trainer.state.log_history[-1]["eval_accuracy"]
    return result


def dpo_trainer(options: dict[str, Any]) -> dict[str, Any]:
    from trl import DPOConfig, DPOTrainer

    class OnGivenIds(DPOTrainer):
        def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
            return dataset

    model, pairs = load(transformers.AutoModelForCausalLM, options), read(options["data"], options.get("rows"))
    config = DPOConfig(max_length=None, precompute_ref_log_probs=options["precompute"], **arguments(options))
    started = time.perf_counter()  # the reference is computed while the trainer is built
    built = OnGivenIds(model, args=config, train_dataset=pairs, peft_config=lora("CAUSAL_LM"))
    reference = (time.perf_counter() - started) * options["precompute"]
    return {"seconds": reference + timed(built)["seconds"]}


def prepare_pairs(options: dict[str, Any]) -> None:
    build_reward_trainer(options)


def prepare_chats(options: dict[str, Any]) -> None:
    from trl import SFTConfig, SFTTrainer

    tokenizer = transformers.AutoTokenizer.from_pretrained(options["model"])
    tokenizer.chat_template = tokenizer.chat_template or options["template"]
    config = SFTConfig(max_length=None, dataset_num_proc=options["workers"], **arguments(options))
    model = load(transformers.AutoModelForCausalLM, options)
    SFTTrainer(model, config, train_dataset=read(options["data"]), processing_class=tokenizer)


def evaluate_pairs(options: dict[str, Any]) -> None:
    trainer = build_reward_trainer(options)
    trainer.evaluate(trainer.train_dataset)


def prepare_text(options: dict[str, Any]) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(options["model"])
    lines = Dataset.from_text(options["data"], cache_dir=options["folder"], keep_linebreaks=True)
    lines.map(lambda rows: tokenizer(rows["text"]), batched=True, remove_columns="text")


def merged(options: dict[str, Any]) -> Any:
    return PeftModel.from_pretrained(
        load(transformers.AutoModelForCausalLM, options), options["adapter"]
    ).merge_and_unload()


def export(options: dict[str, Any]) -> None:
    merged(options).save_pretrained(options["folder"])
    transformers.AutoTokenizer.from_pretrained(options["model"]).save_pretrained(options["folder"])


def generate(options: dict[str, Any]) -> None:
    model, tokenizer = (
        merged(options).to("cuda" if ON_GPU else "cpu"),
        transformers.AutoTokenizer.from_pretrained(options["model"]),
    )
    inputs = tokenizer(tokenizer.eos_token + options["prompt"], return_tensors="pt").to(model.device)
    model.generate(**inputs, max_new_tokens=options["tokens"], streamer=transformers.TextStreamer(tokenizer))


def trainer(options: dict[str, Any]) -> dict[str, Any]:
    model = get_peft_model(load(transformers.AutoModelForCausalLM, options, use_cache=False), lora("CAUSAL_LM"))
    blocks = read(options["data"], options.get("rows")).map(lambda row: {"labels": row["input_ids"]})
    config = transformers.TrainingArguments(**arguments(options | {"fused_loss": True}))
    return timed(transformers.Trainer(model, config, train_dataset=blocks))


def sft_trainer(options: dict[str, Any]) -> dict[str, Any]:
    from trl import SFTConfig, SFTTrainer

    model, blocks = load(transformers.AutoModelForCausalLM, options), read(options["data"], options.get("rows"))
    config = SFTConfig(max_length=None, **arguments(options))
    return timed(SFTTrainer(model, config, train_dataset=blocks, peft_config=lora("CAUSAL_LM")))


def pipeline(options: dict[str, Any]) -> dict[str, Any]:
    classify = transformers.pipeline("text-classification", options["model"], dtype=DTYPES[options["precision"]])
    texts = list(read(options["data"], options.get("rows"))["text"])
    started = time.perf_counter()
    scores = [
        result["score"] for result in classify(texts, batch_size=options["micro_batch"], add_special_tokens=False)
    ]
    return {"seconds": time.perf_counter() - started, "scores": scores}


if __name__ == "__main__":
    # cuDNN's attention plans anew for each length, so it suits only blocks of one length.
    torch.backends.cuda.enable_cudnn_sdp(sys.argv[1] in ("trainer", "sft_trainer"))
    outcome = globals()[sys.argv[1]](json.loads(sys.argv[2])) or {}
    if os.environ.get("RANK", "0") == "0":
        print(
            "RESULT", json.dumps(outcome | {"gpu_gib": torch.cuda.max_memory_allocated() / 2**30 if ON_GPU else None})
        )
