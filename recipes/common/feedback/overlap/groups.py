"""Which prompts belong together: those with the same opening, and near-copies."""

import numpy as np
lazy from scipy.sparse import coo_array
lazy from scipy.sparse.csgraph import connected_components

LARGEST_GROUP_SHARE, LARGEST_GROUP = 0.2, 200
SIMILARITIES = (0.6, 0.8, 0.95)
LEAST_CONTINUATIONS = 3  # an opening that goes on in fewer ways is one conversation, cut at several turns


def group_prompts(openings_ND: np.ndarray, signatures_NS: np.ndarray) -> np.ndarray:
    """A hash per prompt, which its group shares, and 0 for a text without turns.

    What would make a group too large to hold out is told apart.
    """
    limit = max(min(LARGEST_GROUP_SHARE * len(openings_ND), LARGEST_GROUP), 8)
    groups = _by_opening(openings_ND, limit)
    unsettled = np.flatnonzero(groups)
    for similarity in SIMILARITIES:
        if len(unsettled) > 1:
            merged = _with_near_copies(groups[unsettled], signatures_NS[unsettled], similarity)
            _, numbers, sizes = np.unique(merged, return_inverse=True, return_counts=True)
            fits = sizes[numbers] <= limit  # the others share a template, and get a stricter test
            groups[unsettled[fits]], unsettled = merged[fits], unsettled[~fits]
    return groups


def _by_opening(openings_ND: np.ndarray, limit: float) -> np.ndarray:
    """An opening such as "Hi", which many different conversations share, gives way to the turns after it."""
    groups = openings_ND[:, 0].copy()
    for deeper in openings_ND.T[1:]:
        names, sizes = np.unique(groups, return_counts=True)
        for name in names[sizes > limit]:
            members = groups == name
            if len(np.unique(deeper[members])) >= LEAST_CONTINUATIONS:
                groups[members] = deeper[members]
    return groups


def _with_near_copies(groups: np.ndarray, signatures_NS: np.ndarray, similarity: float) -> np.ndarray:
    """Only prompts that agree in a whole band of four places are compared, so the time grows with their number."""
    names, numbers = np.unique(groups, return_inverse=True)
    links = []
    for band in np.ascontiguousarray(signatures_NS).view(np.uint64).T:
        order = np.argsort(band, kind="stable")
        neighbours = np.stack([order[:-1], order[1:]])
        first, second = neighbours = neighbours[:, band[order[:-1]] == band[order[1:]]]
        links.append(numbers[neighbours[:, (signatures_NS[first] == signatures_NS[second]).mean(1) >= similarity]])
    first, second = np.concatenate(links, axis=1)
    if (first == second).all():
        return groups
    graph = coo_array((np.ones(len(first), bool), (first, second)), shape=(len(names),) * 2)
    components = connected_components(graph, directed=False)[1]
    return names[np.unique(components, return_index=True)[1]][components[numbers]]
