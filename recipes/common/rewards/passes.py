"""Forward passes over examples: what they cost, and their outputs in order."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from launcher import console
from launcher.runtime.passes import PassRunner
from recipes.common.data.arrays import offsets
from recipes.common.feedback.examples import Examples
from recipes.common.model.memory import Workload


def workload(examples: Examples, pad_to: int | None) -> Workload:
    counts = examples.column("text_count")
    keys = np.add.reduceat(examples.arrays["length"][examples.text_rows].astype(np.int64), offsets(counts)[:-1])
    return Workload(
        counts * pad_to if pad_to else examples.column("cost"),
        keys,
        lambda chosen: examples[chosen].texts(),
        lambda chosen: examples[chosen].first_texts(),
    )


def outputs_in_order(
    examples: Examples, compute: Callable[[Examples], Tensor], packed: bool, passes: PassRunner, title: str
) -> Tensor:
    """[reads, attributes] on the CPU, for examples in their stored order, with the work divided between ranks."""
    everything, costs = np.arange(len(examples)), examples.column("cost")
    grouping = partial(examples.related, everything) if packed else None
    with console.Bar(title, int(costs.sum())) as bar:
        parts = passes.map(lambda indices: compute(examples[indices]), everything, costs, bar, grouping)
    rows = examples[np.concatenate([indices for indices, _ in parts])].read_rows
    return torch.cat([outputs for _, outputs in parts])[np.argsort(rows)]
