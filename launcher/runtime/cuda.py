"""Taking a card, and what its allocator knows."""

import gc
import os
import re
import resource
import warnings
from collections.abc import Sequence

import torch
from accelerate.utils import check_cuda_p2p_ib_support

from launcher.errors import UserError
from launcher.launch.gpus import USE_CPU, Gpu


def bind(gpus: Sequence[Gpu], local_rank: int) -> None:
    try:
        with warnings.catch_warnings(action="ignore"):  # about a card without kernels, which is refused below
            torch.cuda.set_device(local_rank)
            torch.cuda.init()
    except (AssertionError, AttributeError, RuntimeError) as error:
        cause = error if torch.version.cuda else f"torch {torch.__version__} is a build without CUDA"
        raise UserError(
            f"This host has GPUs, but torch cannot use them: {cause}. "
            f"Install a CUDA build of torch that suits the driver in nvidia-smi. {USE_CPU}"
        ) from error
    check_kernels(torch.device("cuda", local_rank), f"GPU {gpus[local_rank].index}")
    torch.cuda.reset_peak_memory_stats()  # a sweep's ranks run one trial after another
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for every length, and nearly every text has a new one
    if not check_cuda_p2p_ib_support():  # RTX 40 cards on older drivers
        os.environ.setdefault("NCCL_P2P_DISABLE", "1")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")


def has_kernels(capability: tuple[int, int], architectures: Sequence[str]) -> bool:
    """Machine code (sm) runs on later cards of its own generation, and PTX (compute) on all later ones."""
    built = [(kind, divmod(int(number), 10)) for kind, number in re.findall(r"(sm|compute)_(\d+)", str(architectures))]
    return not built or any(v <= capability and (kind == "compute" or v[0] == capability[0]) for kind, v in built)


def check_kernels(device: torch.device, name: str) -> None:
    capability, architectures = torch.cuda.get_device_capability(device), torch.cuda.get_arch_list()
    if not has_kernels(capability, architectures):
        raise UserError(
            f"{name} ({torch.cuda.get_device_name(device)}) has compute capability {capability[0]}.{capability[1]}, "
            f"and torch {torch.__version__} has kernels only for {', '.join(architectures)}. Choose another card "
            f"with --gpu_ids, or install a build of torch for this one. {USE_CPU}"
        )


def peak_memory_gib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def release_memory() -> None:
    """Models hold reference cycles, so dropping one frees nothing until a collection."""
    gc.collect()
    torch.cuda.empty_cache()
