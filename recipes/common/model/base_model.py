"""Finding a base model, telling whether its weights changed, and whether it fits. Loads no weights."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

lazy from huggingface_hub.errors import GatedRepoError
lazy from transformers import AutoConfig
lazy from transformers.utils import cached_file

from launcher.errors import UserError, first_line
from launcher.storage import digest, file_digest

# Architectures whose packed results the tests compare with plain ones. Others run as ordinary padded batches.
PACKED_TYPES = frozenset(
    {
        *("llama", "mistral", "qwen2", "qwen3", "phi3", "gemma", "gemma3_text", "gpt2", "gpt_neox", "opt", "smollm3"),
        *("granite", "olmo", "olmo2", "olmo3", "mixtral", "qwen2_moe", "qwen3_moe", "granitemoe", "olmoe"),
    }
)


@contextmanager
def hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        text = f"{error} {error.__cause__!r}".lower()
        # The hub's answer to an unknown name mentions gated repositories too.
        if isinstance(error.__cause__ or error, GatedRepoError):
            fix = f"It is gated: accept its terms at https://huggingface.co/{name} and run `hf auth login`."
        elif "trust_remote_code" in text and "custom code" in text:
            fix = "It comes with its own code. If you trust that, pass --model.trust_remote_code."
        elif "connect" in text or "offline" in text:
            fix = "Check the name and the network, or download the model elsewhere and name its folder."
        else:
            fix = "Check the spelling of the hub name or folder; a private model needs `hf auth login`."
        raise UserError(f"Cannot load the model {name}: {first_line(error)}\n{fix}") from error


@dataclass(frozen=True)
class BaseModel:
    name: str
    revision: str | None  # the hub's commit
    fingerprint: str
    config: Any
    trust_remote_code: bool = False

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config()

    @property
    def layers(self) -> int:
        return int(self.text_config.num_hidden_layers)

    @property
    def width(self) -> int:
        config = self.text_config
        return int(getattr(config, "word_embed_proj_dim", config.hidden_size))

    @property
    def heads(self) -> tuple[int, int, int]:
        """Of queries, of keys, and their width."""
        config = self.text_config
        queries = getattr(config, "num_attention_heads", 1)
        keys = getattr(config, "num_key_value_heads", None) or queries
        return queries, keys, getattr(config, "head_dim", None) or config.hidden_size // queries

    @property
    def experts_per_token(self) -> int:
        """0 for a dense model."""
        return int(getattr(self.text_config, "num_experts_per_tok", None) or 0)

    @property
    def packs(self) -> bool:
        return self.config.model_type in PACKED_TYPES and not getattr(self.config, "use_bidirectional_attention", False)

    @property
    def has_plain_logits(self) -> bool:
        """Whether the logits are just scaled hidden states times a matrix. Other models cap or shift them."""
        return self.packs and not getattr(self.config, "final_logit_softcapping", None)

    @property
    def can_be_cut(self) -> bool:
        """Whether its first N layers and its final norm make a model of their own."""
        return self.packs and getattr(self.config, "do_layer_norm_before", True)

    @property
    def positions(self) -> int | None:
        rope = getattr(self.text_config, "rope_parameters", None) or {}
        limit = getattr(self.text_config, "max_position_embeddings", None)
        if rope.get("rope_type") == "longrope":  # beyond this, a text's result depends on its batch mates
            return getattr(self.text_config, "original_max_position_embeddings", None) or rope.get(
                "original_max_position_embeddings", limit
            )
        return limit

    def max_length(self, requested: int | None, default: int) -> int:
        if requested and self.positions and requested > self.positions:
            raise UserError(
                f"--data.max_length {requested} is beyond the {self.positions} positions of {self.name}. "
                f"Use {self.positions} or less."
            )
        return requested or min(default, self.positions or default)

    def cut_config(self, layers: int | None) -> Any:
        config = copy.deepcopy(self.config)
        if layers and layers < self.layers:
            config.num_hidden_layers = layers
            for per_layer in ("layer_types", "no_rope_layers"):
                if getattr(config, per_layer, None):
                    setattr(config, per_layer, getattr(config, per_layer)[:layers])
        return config


def find_base_model(name: str, revision: str | None, cache_dir: Path, trust_remote_code: bool = False) -> BaseModel:
    folder = Path(name)
    if (folder / "summary.json").is_file() and not (folder / "config.json").is_file():
        raise UserError(f"{name} is a run's folder. Export it first and name the export, or use --model.init_from.")
    if (folder.is_dir() or name.startswith(("/", "."))) and not (folder / "config.json").is_file():
        raise UserError(f"There is no model in {name}: it needs a config.json. Check the path.")
    with hub_errors(name):
        revision = None if folder.is_dir() else Path(cached_file(name, "config.json", revision=revision)).parent.name
        # A config may name attention or expert kernels on the hub, which loading would fetch and run.
        stock = {"attn_implementation": None, "experts_implementation": None}
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code, **stock)
    return BaseModel(name, revision, revision or _folder_fingerprint(folder, cache_dir), config, trust_remote_code)


def _folder_fingerprint(folder: Path, cache_dir: Path) -> str:
    """A hash of the content, remembered by size and change time, since large weights take a while to read."""
    files = sorted([folder / "config.json", *folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")])
    stamps = [(str(path.resolve()), path.stat().st_size, path.stat().st_ctime_ns) for path in files]
    memos, key = cache_dir / "fingerprints", digest(stamps)
    for memo in memos.glob(f"{key}-*"):  # its name says it all, so it has no content to be damaged
        return memo.name.removeprefix(f"{key}-")
    fingerprint = digest([file_digest(path) for path in files])
    memos.mkdir(parents=True, exist_ok=True)
    (memos / f"{key}-{fingerprint}").touch()
    return fingerprint
