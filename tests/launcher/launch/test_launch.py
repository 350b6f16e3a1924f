"""Configs, GPU binding against a faked inventory, and the three ways to launch."""

import json
import os
import re
import shutil
import subprocess
import sys
import types
import zipfile

import psutil
import pytest
import yaml
from helpers import CAUSAL, REWARD, ROOT, command, job, summary

from launcher.errors import UserError
from launcher.launch import gpus
from launcher.launch.config import SHIPPED, load_config
from launcher.launch.group import rank_environment
from launcher.launch.outer import Outer
from launcher.launch.plan import Plan, make_plan
from launcher.runtime.cuda import has_kernels
from launcher.settings.base import LaunchSettings
from recipes.common.model import memory
from recipes.common.model.base_model import find_base_model
from recipes.common.model.footprint import Footprint
from recipes.common.model.loading import BackboneSpec

GIB = 2**30
ACCELERATE = ("-m", "accelerate.commands.accelerate_cli", "launch")
FAKE_NVML = """
from types import SimpleNamespace
class NVMLError(Exception): pass
class NVMLError_NotSupported(NVMLError): pass
def nvmlInit(): pass
def nvmlDeviceGetCount(): return 8
def nvmlDeviceGetHandleByIndex(index): return index
def nvmlDeviceGetUUID(index): return f"GPU-{index}aa"
def nvmlDeviceGetName(index): return "Fake A100"
def nvmlDeviceGetMemoryInfo(index): return SimpleNamespace(free=2**36, total=2**36)
def nvmlDeviceGetCudaComputeCapability(index): return 8, 0
"""
PROBE = """
import os
from launcher.recipe import Recipe
from launcher.settings.base import RunSettings
def show(settings, world):
    seen = world.gather([(os.environ["CUDA_VISIBLE_DEVICES"], os.environ["OMP_NUM_THREADS"])])
    if world.is_main:
        print("SEEN", seen, world.precision)
RECIPE = Recipe("probe", RunSettings, show)
if __name__ == "__main__":
    RECIPE.main()
"""


@pytest.fixture
def plan(monkeypatch, tmp_path):
    free = [1, 40, 76, 77, 78, 80, 79, 75]
    cards = [gpus.Gpu(n, f"GPU-{n}aa", "Fake A100", free[n] * GIB, 80 * GIB, 8) for n in range(8)]
    monkeypatch.setattr(gpus, "inventory", lambda: cards)

    def make(text=None, visible=None, **flags):
        if text:
            (tmp_path / "config.yaml").write_text(text)
            flags["config"] = str(tmp_path / "config.yaml")
        return make_plan(LaunchSettings(**flags), Outer({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}))

    return make


@pytest.mark.parametrize(
    ("text", "visible", "flags", "cards"),
    [
        ("gpu_ids: 6,7\nnum_processes: 2", None, {}, [6, 7]),
        ('gpu_ids: "7,6"', None, {}, [7, 6]),
        ("gpu_ids: [0, 1]\nmixed_precision: no", None, {}, [0, 1]),
        ("gpu_ids: 0\ndistributed_type: NO", None, {}, [0]),
        ("gpu_ids: all", None, {}, list(range(8))),
        ("gpu_ids: all\nnum_processes: 2", None, {}, [5, 6]),
        ("gpu_ids: auto:3", None, {}, [4, 5, 6]),
        ("gpu_ids: 0,1", "4,5", {}, [4, 5]),
        ("gpu_ids: 1", "GPU-3aa,GPU-2", {}, [2]),
        ("gpu_ids: all", "2,3", {}, [2, 3]),
        ("gpu_ids: 0,1\nnum_processes: 2", None, {"gpu_ids": "2,3,4"}, [2, 3, 4]),
        (None, None, {}, [5]),
        (None, "0,1", {}, [1]),
        (None, "", {}, []),
        ("use_cpu: true\nnum_processes: 2", None, {}, []),
    ],
)
def test_binds_exactly_the_cards_named(plan, text, visible, flags, cards):
    made = plan(text, visible, **flags)
    assert [gpu.index for gpu in made.gpus] == cards
    for rank in range(made.processes):
        environment = rank_environment(made, rank, {"CUDA_VISIBLE_DEVICES": "0"})
        assert environment["CUDA_VISIBLE_DEVICES"] == ",".join(f"GPU-{card}aa" for card in cards)


@pytest.mark.parametrize(
    ("text", "visible", "cause"),
    [
        ("gpu_ids: 8", None, "no GPU 8"),
        ("gpu_ids: 4,5", "4,5", "no GPU 4"),
        ("gpu_ids: 0", "", "no GPU 0"),
        ("gpu_ids: 1,1", None, "repeat"),
        ("gpu_ids: first", None, "Cannot read"),
        ("gpu_ids: 0,1\nnum_processes: 4", None, "num_processes"),
        ("gpu_ids: auto:7", None, "7 idle"),
        ("distributed_type: MEGATRON_LM", None, "not supported"),
        ("gpu_id: 3", None, "spelling"),
        ("num_machines: 2\nnum_processes: 2", None, "main_process_ip"),
    ],
)
def test_refuses_what_cannot_be_bound(plan, text, visible, cause):
    with pytest.raises(UserError, match=cause):
        plan(text, visible)


def test_precision_comes_from_flag_then_config_then_hardware(plan):
    assert plan("mixed_precision: fp16").precision("bf16") == "bf16"
    assert plan("mixed_precision: fp16").precision(None) == "fp16"
    assert plan("mixed_precision: no").precision(None) == "fp32"
    assert plan("mixed_precision: fp16").precision("auto") == "bf16"
    volta = Plan(gpus=(gpus.Gpu(0, "GPU-0", "V100", GIB, GIB, 7),))
    assert volta.precision(None) == "fp16"
    with pytest.raises(UserError, match="Ampere"):
        volta.precision("bf16")


def test_a_large_model_is_refused_on_a_full_card_and_on_an_unasked_cpu(plan, tmp_path):
    from transformers import LlamaConfig

    LlamaConfig().save_pretrained(tmp_path / "7b")  # no weights, so none can have been loaded
    spec = BackboneSpec(find_base_model(str(tmp_path / "7b"), None, tmp_path), "bf16")
    with pytest.raises(UserError, match="GPU 0 has 1.0 GiB free"):
        memory.check_fits(Footprint(spec, plan("gpu_ids: 0"), "adamw"))
    with pytest.raises(UserError, match="6.6 billion"):
        memory.check_fits(Footprint(spec, Plan(), "adamw"))
    memory.check_fits(asked := Footprint(spec, Plan(cpu_asked=True), "adamw"))
    assert asked.weights == pytest.approx(13.2e9, rel=0.01)


def test_every_shipped_config_and_preset_is_valid():
    from accelerate.commands.config.config_args import load_config_from_file

    for path in SHIPPED.glob("*.yaml"):
        assert (
            load_config(f"accelerate_configs/{path.name}", {}).num_processes
            == load_config_from_file(str(path)).num_processes
        )
    presets = sorted((ROOT / "recipes/reward/presets").glob("*.yaml"))
    assert len(presets) == 6
    for path in presets:
        settings = job(REWARD, "--settings", path.stem, "--lora.rank", 4).settings
        assert (
            settings["model"]["quantization"]
            == {"linear": "8bit", "lora": "none", "qlora": "4bit"}[path.stem.split("-")[-1]]
        )
        assert settings["lora"]["rank"] == 4


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--learning_rate", "1"], "Did you mean --train.learning_rate"),
        (["--train.epochs", "0"], "--train.epochs 0"),
        (["--model.head", "deep"], "'linear', 'lora' or 'full'"),
        (["--resume"], "needs --output_dir"),
        (["--train.solver", "fit", "--train.epochs", "2"], "takes a linear head"),
        (["--data.train", "missing.jsonl"], "no file or folder missing.jsonl"),
    ],
)
def test_a_mistake_is_shown_once_with_status_2(llama, tmp_path, flags, cause):
    output = command("-m", REWARD, "--gpu_ids", "0,1", "--model.name", llama, *flags, status=2, cwd=tmp_path)
    assert output.count(cause) == 1
    assert "Traceback" not in output
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("program", [REWARD, CAUSAL, "launcher"])
def test_help_imports_no_torch(program):
    output = command("-X", "importtime", "-m", program, "--help")
    assert "usage:" in output
    assert not re.search(r"\| +(torch|transformers|numpy)$", output, re.MULTILINE)


def test_the_exact_command_trains_on_the_sample_from_a_built_wheel(llama, tmp_path):
    command("-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    exact = ("-m", REWARD, "--config", "accelerate_configs/2gpu.yaml")
    output = command(
        *ACCELERATE, *exact, "--model.name", llama, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path / "site")}
    )
    (run,) = (tmp_path / "runs").iterdir()
    assert (summary(run)["status"], summary(run)["processes"]) == ("finished", 2)
    assert f"{tmp_path}/site/recipes/reward/sample.jsonl" in output
    assert output.count("shipped sample") == output.count("2 rank(s) on the CPU") == 1


@pytest.fixture
def faked(tmp_path, monkeypatch):
    (tmp_path / "pynvml.py").write_text(FAKE_NVML)
    (tmp_path / "probe.py").write_text(PROBE)
    (tmp_path / "mine.yaml").write_text(
        "distributed_type: MULTI_GPU\ngpu_ids: 2,3\nnum_processes: 2\nmixed_precision: fp16\nmain_process_port: 0"
    )
    default = {"compute_environment": "LOCAL_MACHINE", "distributed_type": "MULTI_GPU", "num_processes": 3}
    default |= {"gpu_ids": "0,1,2", "mixed_precision": "bf16", "main_process_port": 0}
    (tmp_path / "accelerate").mkdir()
    (tmp_path / "accelerate/default_config.yaml").write_text(yaml.safe_dump(default))
    monkeypatch.delenv("OMP_NUM_THREADS")
    return {
        "cwd": tmp_path,
        "env": {"PYTHONPATH": str(tmp_path), "HF_HOME": str(tmp_path), "CUDA_VISIBLE_DEVICES": "4,5,6,7"},
    }


@pytest.mark.parametrize(
    "words", [("-m", "probe", "--config", "mine.yaml"), ("--config_file", "mine.yaml", "-m", "probe")]
)
def test_the_named_config_wins_over_the_outer_launch_and_stays_in_the_allocation(faked, words):
    output = command(*ACCELERATE, *words, "--dry_run", **faked)
    threads = str(max(1, len(os.sched_getaffinity(0)) // 2))
    assert f"SEEN {[('GPU-6aa,GPU-7aa', threads)] * 2} fp16" in output
    assert re.findall(r"(\d) +(\d) +Fake A100 +64.0 GiB", output) == [("0", "6"), ("1", "7")]


@pytest.mark.skipif("+cpu" not in sys.modules["torch"].__version__, reason="needs a torch without CUDA")
def test_gpus_that_torch_cannot_use_stop_the_run(faked):
    assert command("-m", "probe", "--config", "mine.yaml", status=2, **faked).count("torch cannot use them") == 1


def test_doctor_checks_every_rank(tmp_path):
    words = ["--config", "accelerate_configs/2gpu.yaml", "--full", "--output", tmp_path / "machine.json"]
    output = command("-m", "launcher", "doctor", *words)
    assert output.count("right over 2 rank(s)") == 2 and "FAILED" not in output
    results = {(row["rank"], row["check"]): row["detail"] for row in json.loads(words[-1].read_text())["checks"]}
    assert 0 < results[1, "packed, bf16, 4bit"]["gradient_error"] < 0.1
    assert results[0, "LoRA speed and memory"]["tokens_per_second"] > 0


DEEPSPEED, FSDP = "distributed_type: DEEPSPEED\ndeepspeed_config: ", "distributed_type: FSDP\nfsdp_config: "


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (DEEPSPEED + "{zero_stage: 0}", {"shard": False}),
        (
            DEEPSPEED + "{zero_stage: 2, offload_param_device: none, gradient_accumulation_steps: 1}",
            {"shard": True, "offload": False},
        ),
        (
            DEEPSPEED + "{zero_stage: 3, offload_optimizer_device: cpu, gradient_clipping: 0.5}",
            {"offload": True, "train_defaults": {"max_grad_norm": 0.5}},
        ),
        (
            FSDP + "{fsdp_activation_checkpointing: true}",
            {"shard": True, "train_defaults": {"gradient_checkpointing": True}},
        ),
        (FSDP + "{fsdp_reshard_after_forward: false, fsdp_offload_params: true}", {"reshard": False, "offload": True}),
        (FSDP + "{fsdp_sharding_strategy: NO_SHARD}", {"shard": False}),
        (
            FSDP + "{fsdp_sharding_strategy: 4}\nnum_machines: 2\nmain_process_ip: a\nmain_process_port: 1",
            {"replicas": 2},
        ),
        (
            "parallelism_config: {parallelism_config_dp_replicate_size: 2, parallelism_config_dp_shard_size: 2}",
            {"shard": True, "replicas": 2},
        ),
        (DEEPSPEED + "{offload_param_device: nvme}", "offload_param_device"),
        (DEEPSPEED + "{gradient_accumulation_steps: 4}", "--train.batch_size"),
        (FSDP + "{fsdp_ignored_modules: lm_head}", "fsdp_ignored_modules"),
        ("parallelism_config: {parallelism_config_tp_size: 2}", "Only data parallelism"),
    ],
)
def test_a_backends_key_is_obeyed_or_refused(plan, text, expected):
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            plan(f"num_processes: 4\n{text}")
    else:
        assert expected.items() <= vars(plan(f"num_processes: 4\n{text}")).items()


def test_a_deepspeed_file_is_read_and_flags_win_over_it(plan, tmp_path):
    zero = {"stage": 3, "offload_param": {"device": "cpu"}, "overlap_comm": True}
    keys = {"zero_optimization": zero, "gradient_clipping": 0.3, "bf16": {"enabled": True}, "train_batch_size": "auto"}
    (tmp_path / "zero.json").write_text(json.dumps(keys))
    made = plan(f"{DEEPSPEED}{{deepspeed_config_file: {tmp_path}/zero.json}}\nnum_processes: 2")
    assert (made.offload, made.config_precision, "ZeRO stage 3" in made.note) == (True, "bf16", True)
    for flags, norm in (([], 0.3), (["--train.max_grad_norm", 1], 1)):
        assert job(REWARD, "--config", tmp_path / "config.yaml", *flags).settings["train"]["max_grad_norm"] == norm


def test_a_deepspeed_file_offloads_in_its_older_spelling_and_may_name_only_our_optimizer(plan, tmp_path):
    def plan_of(**keys):
        (tmp_path / "zero.json").write_text(json.dumps(keys))
        return plan(f"{DEEPSPEED}{{deepspeed_config_file: {tmp_path}/zero.json}}\nnum_processes: 2")

    adamw = {"type": "AdamW", "params": {"lr": "auto"}}
    assert plan_of(zero_optimization={"stage": 2, "cpu_offload": True}, optimizer=adamw).offload
    for key, kind in (("optimizer", "Lamb"), ("scheduler", "WarmupLR")):
        with pytest.raises(UserError, match="use the --train flags"):
            plan_of(**{key: adamw | {"type": kind}})


def test_a_query_that_a_card_does_not_support_loses_no_card(monkeypatch):
    nvml = types.ModuleType("pynvml")
    exec(FAKE_NVML, vars(nvml))

    def fails_on(card, query, error):
        return lambda index: query(index) if index != card else (_ for _ in ()).throw(error())

    for card, name in enumerate(("MemoryInfo", "Name", "UUID", "CudaComputeCapability")):
        query = f"nvmlDeviceGet{name}"
        setattr(nvml, query, fails_on(card, getattr(nvml, query), nvml.NVMLError_NotSupported))
    nvml.nvmlDeviceGetHandleByIndex = fails_on(7, nvml.nvmlDeviceGetHandleByIndex, nvml.NVMLError)
    monkeypatch.setattr(gpus, "pynvml", nvml)
    found = gpus.inventory()
    assert [gpu.index for gpu in found] == list(range(7))
    assert (found[0].total, found[2].uuid) == (psutil.virtual_memory().total, "2")
    assert Plan(gpus=(found[3],)).precision(None) == "fp16"


@pytest.mark.parametrize(
    ("capability", "extra", "works"),
    [((7, 0), [], False), ((8, 9), [], True), ((10, 0), [], False), ((12, 0), ["compute_90"], True)],
)
def test_a_card_needs_kernels_of_its_generation(capability, extra, works):
    assert has_kernels(capability, ["sm_75", "sm_80", "sm_86", "sm_90a", *extra]) == works


@pytest.mark.parametrize(
    "variables",
    [{"RANK": "0", "WORLD_SIZE": "2"}, {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2"}, {"PMI_SIZE": "4"}],
)
def test_a_schedulers_copies_do_not_each_train_alone(variables, tmp_path):
    assert "each would train alone" in command("-m", REWARD, status=2, env=variables, cwd=tmp_path)


def test_an_old_python_is_named_in_one_line_before_anything_installs(tmp_path):
    for name in ("scripts", "pyproject.toml", "constraints.txt"):
        (shutil.copytree if name == "scripts" else shutil.copy)(ROOT / name, tmp_path / name)
    result = subprocess.run(
        [tmp_path / "scripts/quickstart.sh"], env=os.environ | {"PYTHON": "false"}, capture_output=True, text=True
    )
    assert (result.returncode, result.stderr.count("\n"), "Python 3.15" in result.stderr) == (2, 1, True)
    assert not (tmp_path / ".venv").exists()
