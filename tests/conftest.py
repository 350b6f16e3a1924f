import functools
import os

os.environ.update(WANDB_MODE="disabled", HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
os.environ.pop("WANDB_API_KEY", None)

import pytest
import torch
from helpers import Ranks, write_pairs
from hypothesis import settings
from tiny_models import build_model

settings.register_profile("quick", max_examples=60, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    os.environ.update(XDG_CACHE_HOME=str(home), HF_HOME=str(home / "hf"), NETRC=str(home / "netrc"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny("llama") is the folder of a small random model with its tokenizer."""
    return functools.cache(lambda kind="llama", **options: build_model(tmp_path_factory.mktemp(kind), kind, **options))


@pytest.fixture(scope="session")
def llama(tiny):
    return tiny("llama")


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("data") / "pairs.jsonl", 45)


@pytest.fixture(scope="session")
def two_ranks():
    with Ranks(processes=2) as ranks:
        yield ranks


@pytest.fixture
def workers_at_once(monkeypatch):
    """Three workers take all but the first task."""
    monkeypatch.setenv("RAYON_NUM_THREADS", "3")
    monkeypatch.setattr("launcher.runtime.workers.ALONE_SECONDS", 0)
