"""`sample_hard_negatives`: ST-CRL's positives and negatives, by sorting and rank selection.

Sorted by the right labels, the candidates of each class are a range of rows, less a range inside it, less the rows that
share one or two further labels with the anchor. Counting them, and finding the r-th, then take binary searches only.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from lasar_kernels.checks import as_count, check_tensor, check_type, check_values
from lasar_kernels.ops import define_op


def sample_hard_negatives(
    queries: Tensor,
    answers: Tensor,
    templates: Tensor,
    regions: Tensor,
    *,
    anchors: Tensor | None = None,
    counts: Sequence[int] = (8, 8, 16),
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """Draw a positive and three classes of negatives for each anchor, uniformly and without replacement.

    | Class       | Same as the anchor | Different from the anchor              |
    |-------------|--------------------|----------------------------------------|
    | positive    | query, answer      | row                                    |
    | spatial     | query              | answer                                 |
    | semantic    | region             | query, answer                          |
    | distractor  |                    | region, template; and never a positive |

    Args:
        queries, answers, templates, regions: integer labels [M] of the bank's rows. Only equality matters.
        anchors: integer [A], the rows to draw for; all by default.
        counts: how many spatial negatives, semantic negatives and distractors to draw.
        generator: on the labels' device.

    Returns:
        `positives` [A] and `negatives` [A, sum(counts)] for `hard_negative_info_nce`, the classes side by side in that
        order. A class with too few rows is padded with −1.
    """
    check_tensor("queries", queries, ("M",), kind="integer")
    M, device = queries.shape[0], queries.device
    for name, labels in (("answers", answers), ("templates", templates), ("regions", regions)):
        check_tensor(name, labels, (M,), kind="integer", beside=queries)
    if not isinstance(counts, Sequence) or len(counts) != 3:
        raise ValueError(f"counts must be three integers in a tuple or list, got {counts!r}")
    counts = [1, *[as_count("each of counts", count, least=0) for count in counts]]
    if anchors is None:
        anchors = torch.arange(M, device=device)
    else:
        check_tensor("anchors", anchors, ("A",), kind="integer", beside=queries)
        anchors = anchors.long()
        check_values((anchors >= 0) & (anchors < M), "anchors must index the labels: one is out of range")

    shape = (max(counts), len(counts), anchors.shape[0])
    if generator is None:
        noise = torch.randint(2**62, shape, device=device)
    else:
        check_type("generator", generator, torch.Generator)
        noise = torch.randint(2**62, shape, device=device, generator=generator)
    labels = torch.stack([queries.long(), answers.long(), templates.long(), regions.long()])
    positives, negatives = _sample(labels, anchors, noise, counts)
    return positives, negatives


def _select(labels: Tensor, anchors: Tensor, noise: Tensor, counts: list[int]) -> tuple[Tensor, Tensor]:
    M = labels.shape[1]
    if anchors.numel() == 0:
        return _allocate(labels, anchors, noise, counts)
    query, answer, template, region = _renumber(labels)

    pair = query * M + answer
    pair_keys, by_pair = pair.sort(stable=True)
    place_keys, by_place = (region * M + query).sort(stable=True)
    position = torch.empty_like(by_pair).scatter_(0, by_pair, torch.arange(M, device=labels.device))[anchors]
    pair = torch.searchsorted(pair_keys, pair)
    same_answer, same_template, same_pair, same_both = (
        _Peers(label[by_place], label[anchors]) for label in (answer, template, pair, _renumber(pair * M + template))
    )

    def rank_of_distractors(positions: Tensor, pairs_before: Tensor) -> Tensor:
        """How many rows before each position share neither the anchor's template nor its query and answer."""
        return positions - same_template.before(positions) - pairs_before + same_both.before(positions)

    spatial = _nested_ranges(pair_keys, query[anchors], answer[anchors])
    positive = torch.stack([spatial[1], position, position + 1, spatial[2]])
    places = _nested_ranges(place_keys, region[anchors], query[anchors])
    semantic = places - same_answer.before(places)
    whole = torch.zeros_like(position)
    elsewhere = torch.stack([whole, places[0], places[3], whole + M])
    pairs_before = same_pair.before(elsewhere)
    distractor = rank_of_distractors(elsewhere, pairs_before)
    ranks, drawn = _draw(torch.stack([positive, spatial, semantic, distractor], 1), counts, noise)
    positive, spatial, semantic, distractor = (ranks[:count, i] for i, count in enumerate(counts))

    # Bisect the anchor's positives for how many precede each distractor. That matters only if one of them has another
    # template, and the CPU can look up the longest such list for free.
    available = pairs_before[-1]
    longest = int(available.where(available > same_both.before(whole + M), 0).max()) if labels.is_cpu else M
    passed = torch.zeros_like(distractor)
    for bit in reversed(range(longest.bit_length())):
        last = passed + ((1 << bit) - 1)
        precedes = (last < available) & (rank_of_distractors(same_pair.position(last), last) <= distractor)
        passed.add_(precedes, alpha=1 << bit)
    skipped = passed - same_both.before(same_pair.position(passed).where(passed < available, M))

    near = by_pair[torch.cat([positive, spatial]).clamp_max(M - 1)]
    far = by_place[torch.cat([same_answer.stranger(semantic), same_template.stranger(distractor + skipped)]) % M]
    rows = torch.cat([near, far]).where(torch.cat([drawn[:count, i] for i, count in enumerate(counts)]), -1)
    return rows[0].clone(), rows[1:].T.clone(memory_format=torch.contiguous_format)


def _allocate(labels: Tensor, anchors: Tensor, noise: Tensor, counts: list[int]) -> tuple[Tensor, Tensor]:
    return anchors.new_empty(anchors.shape[0]), anchors.new_empty(anchors.shape[0], sum(counts[1:]))


# One opaque op, as the length of its searches would tie a compiled graph to M.
_SCHEMA = "(Tensor labels, Tensor anchors, Tensor noise, SymInt[] counts) -> (Tensor, Tensor)"
_sample = define_op("sample", _SCHEMA, _select, _allocate)


def _renumber(labels: Tensor) -> Tensor:
    """Replace each label by the number of smaller ones, which is where its run starts once they are sorted."""
    return torch.searchsorted(labels.sort().values, labels)


def _nested_ranges(keys: Tensor, outer: Tensor, inner: Tensor) -> Tensor:
    """In `keys` sorted as outer · M + inner: [4,A], where `outer` starts, `inner` starts and ends, and `outer` ends."""
    M = len(keys)
    start = outer * M
    return torch.searchsorted(keys, torch.stack([start, start + inner, start + inner + 1, start + M]))


class _Peers:
    """The positions of the rows that share a label with each anchor. Arguments and results are [...,A]."""

    def __init__(self, labels: Tensor, own: Tensor) -> None:
        """`labels` [M] are renumbered, and `own` [A] are the anchors'."""
        self._size = len(labels)
        self._keys = (labels * self._size + torch.arange(self._size, device=labels.device)).sort().values
        self._first, self._base = own, own * self._size

    def before(self, positions: Tensor) -> Tensor:
        """How many peers precede each position."""
        return torch.searchsorted(self._keys, self._base + positions) - self._first

    def position(self, ranks: Tensor) -> Tensor:
        """Where the peer of each rank is."""
        return self._keys[(self._first + ranks).clamp_max(self._size - 1)] - self._base

    def stranger(self, ranks: Tensor) -> Tensor:
        """Where the row of each rank is among those that are not peers."""
        peers_before = torch.arange(self._size, device=ranks.device) - self._keys // self._size
        return ranks + torch.searchsorted(self._keys - peers_before, self._base + ranks, right=True) - self._first


def _draw(bounds: Tensor, counts: list[int], noise: Tensor) -> tuple[Tensor, Tensor]:
    """Distinct integers [slots,classes,A] from [start, gap) and [resume, stop), and which slots got one."""
    start, gap, resume, stop = bounds
    sizes = (gap - start) + (stop - resume)
    spare = torch.stack([size - count for size, count in zip(sizes, counts, strict=True)]).clamp_min(0)
    # Floyd's algorithm: each slot draws up to its ceiling, and takes the ceiling itself if the draw is a repeat.
    slots = torch.arange(len(noise), device=noise.device)[:, None, None]
    ceilings = spare + slots
    draws = noise % (ceilings + 1)
    # A repeat is an earlier draw, or the ceiling of an earlier slot with a repeat. Doubling follows such chains.
    ordered, order = draws.sort(dim=0, stable=True)
    repeats = torch.zeros_like(draws, dtype=torch.bool).scatter_(0, order[1:], ordered[1:] == ordered[:-1])
    earlier = (draws - spare).where(draws >= spare, slots)
    for _ in range((len(noise) - 1).bit_length()):
        repeats, earlier = repeats | repeats.gather(0, earlier), earlier.gather(0, earlier)
    ranks = start + ceilings.where(repeats, draws)
    return ranks.where(ranks < gap, ranks + (resume - gap)), ceilings < sizes
