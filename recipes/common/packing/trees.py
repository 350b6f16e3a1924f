"""Laying texts out for one forward pass.

Packed, the texts form a tree: in sorted order each shares its opening tokens with the one before, and adds only its
own branch to a single row. So no shared token is computed twice, whether it is a pair's prompt or a system prompt
that every row repeats, and no text is padded. The price is an attention function that knows the tree.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

# Attention holds each text's whole path of keys, so a shared token is cheap but not free.
MOST_IN_GROUP, KEYS_PER_TOKEN = 64, 4


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def _branches(texts: Sequence[np.ndarray]) -> list[tuple[int, int]]:
    """(text, tokens shared with the text before it), in sorted order."""
    order = sorted(range(len(texts)), key=lambda index: texts[index].tobytes())
    shared = [0] + [common_length(texts[a], texts[b]) for a, b in zip(order, order[1:], strict=False)]
    return list(zip(order, shared, strict=True))


def sorted_branches(texts: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The texts' order in a tree, and in that order their lengths and the tokens that each adds."""
    order, shared = np.array(_branches(texts)).T
    lengths = np.array([len(texts[index]) for index in order])
    return order, lengths, lengths - shared


def tree_size(texts: Sequence[np.ndarray]) -> int:
    return sum(len(texts[index]) - shared for index, shared in _branches(texts))


def related_groups(
    texts: Sequence[np.ndarray], costs: np.ndarray, usual: int, most: float = np.inf
) -> tuple[list[np.ndarray], np.ndarray]:
    """Groups of examples that share enough to belong in one pass, and what each group costs there.

    An example is known by one of its texts, and by its cost alone. A group may grow past the `usual` cost by as much
    as the sharing saves, but never past `most`.
    """
    groups: list[list[int]] = []
    group_costs: list[int] = []
    tokens = keys = 0
    for index, shared in _branches(texts) if texts else ():
        cost = int(costs[index])
        tokens, keys = tokens + cost - shared, keys + cost
        together = max(tokens, keys // KEYS_PER_TOKEN)
        related = groups and shared * 8 > cost and len(groups[-1]) < MOST_IN_GROUP
        if related and tokens <= usual + 4 * shared and together <= most:
            groups[-1].append(index)
            group_costs[-1] = together
        else:
            groups.append([index])
            group_costs.append(cost)
            tokens = keys = cost
    return [np.array(group) for group in groups], np.array(group_costs, np.int64)


@dataclass(frozen=True)
class Tree:
    tokens: np.ndarray
    positions: np.ndarray
    paths: list[np.ndarray]  # for each text, where its tokens lie in the row
    branch_lengths: list[int]  # the row is these branches, end to end
    branch_paths: list[np.ndarray]  # what each branch attends to: its ancestors, then itself


def pack(texts: Sequence[np.ndarray]) -> Tree:
    tokens, positions, branch_paths = [], [], []
    path = np.empty(0, np.int64)
    paths, size = [path] * len(texts), 0
    for index, shared in _branches(texts):
        new = len(texts[index]) - shared
        paths[index] = path = np.concatenate([path[:shared], np.arange(size, size + new)])
        if new:
            tokens.append(texts[index][shared:])
            positions.append(np.arange(shared, shared + new))
            branch_paths.append(path)
            size += new
    return Tree(np.concatenate(tokens), np.concatenate(positions), paths, list(map(len, tokens)), branch_paths)


def rounded_up(tree: Tree, multiple: int) -> Tree:
    """With a last branch that no text sees. It repeats the first token, so it overflows only if that token does."""
    size = len(tree.tokens)
    if not (spare := -size % multiple):
        return tree
    return replace(
        tree,
        tokens=np.pad(tree.tokens, (0, spare), constant_values=tree.tokens[0]),
        positions=np.pad(tree.positions, (0, spare)),
        branch_lengths=[*tree.branch_lengths, spare],
        branch_paths=[*tree.branch_paths, np.arange(size, size + spare)],
    )


def pad(texts: Sequence[np.ndarray], length: int) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """Right-padded tokens, their mask, and where each text lies in the flattened batch. Any id serves as padding."""
    mask = np.arange(length) < np.array([len(text) for text in texts])[:, None]
    tokens = np.zeros(mask.shape, np.int64)
    tokens[mask] = np.concatenate(texts)
    return tokens, mask, [row * length + np.arange(len(text)) for row, text in enumerate(texts)]
