"""`sample_hard_negatives`."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lasar_kernels as lk


def eligible(labels, anchors):
    """The four classes as [A,M] matrices, straight from their definitions."""
    query, answer, template, region = (label[anchors, None] == label for label in labels)
    itself = anchors[:, None] == torch.arange(len(labels[0]), device=anchors.device)
    equivalent = query & answer
    return equivalent & ~itself, query & ~answer, region & ~query & ~answer, ~region & ~template & ~equivalent


def classes(labels, anchors, counts):
    positives, negatives = lk.sample_hard_negatives(*labels, anchors=anchors, counts=counts)
    assert positives.dtype == negatives.dtype == torch.int64 and negatives.device == labels[0].device
    return positives[:, None], *negatives.split(counts, 1)


def times_drawn(drawn, rows):
    return drawn.new_zeros(len(drawn), rows + 1).scatter_add_(1, drawn + 1, torch.ones_like(drawn))[:, 1:]


def assert_valid(labels, anchors, counts=(8, 8, 16)):
    for drawn, allowed in zip(classes(labels, anchors, counts), eligible(labels, anchors), strict=True):
        assert (times_drawn(drawn, allowed.shape[1]) <= allowed).all()
        filled = torch.arange(drawn.shape[1], device=drawn.device) < allowed.sum(1, keepdim=True)
        assert torch.equal(drawn >= 0, filled)


@settings(max_examples=100)
@given(
    rows=st.integers(0, 60),
    kinds=st.tuples(*[st.integers(1, 6)] * 4),
    counts=st.tuples(*[st.sampled_from([0, 1, 3, 64])] * 3),
    seed=st.integers(0, 1000),
)
def test_each_class_is_right_distinct_and_as_full_as_it_can_be(device, rows, kinds, counts, seed):
    torch.manual_seed(seed)
    labels = [torch.randint(-(2**62), 2**62, (kind,))[torch.randint(kind, (rows,))].to(device) for kind in kinds]
    assert_valid(labels, torch.arange(rows, device=device), counts)


def test_every_subset_is_equally_likely(device):
    labels = list(torch.randint(3, (4, 70)).to(device))
    anchors = torch.zeros(20_000, dtype=torch.int64, device=device)
    for drawn, allowed in zip(classes(labels, anchors, (3, 3, 5)), eligible(labels, anchors[:1]), strict=True):
        chosen = times_drawn(drawn, 70)[:, allowed[0]].double()
        n, size = drawn.shape[1], chosen.shape[1]
        assert size > n
        expected = torch.full((size, size), n * (n - 1) / (size * (size - 1))).fill_diagonal_(n / size)
        assert ((chosen.T @ chosen).cpu() / len(anchors) - expected).abs().max() < 0.015  # Over 4 standard errors.


def test_long_draws_that_nearly_exhaust_their_class_stay_distinct(device):
    """Repeats then form long chains."""
    rows = torch.arange(1100, device=device)
    assert_valid([rows] * 4, rows[:20], (0, 0, 1090))


def test_a_bank_of_100_000_rows(device):
    labels = [torch.randint(kinds, (100_000,), device=device, dtype=torch.int32) for kinds in (5000, 4, 12, 3000)]
    assert_valid(labels, torch.randint(100_000, (40,), device=device))


def test_defaults_and_generator(device):
    labels = torch.randint(3, (4, 200), device=device)
    state = torch.get_rng_state()
    first, again, other = (
        lk.sample_hard_negatives(*labels, generator=torch.Generator(device).manual_seed(seed)) for seed in (1, 1, 2)
    )
    assert first[0].shape == (200,) and first[1].shape == (200, 32)
    assert all(map(torch.equal, first, again)) and not any(map(torch.equal, first, other))
    assert torch.equal(torch.get_rng_state(), state)


def test_compiles_once_for_all_sizes(device):
    torch.compiler.reset()
    compiled = torch.compile(lk.sample_hard_negatives, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, stance in ((50, "default"), (77, "fail_on_recompile")):
        labels = [torch.randint(3, (rows,), device=device) for _ in range(4)]
        torch.manual_seed(1)
        with torch.compiler.set_stance(stance):
            actual = compiled(*labels)
        torch.manual_seed(1)
        assert all(map(torch.equal, actual, lk.sample_hard_negatives(*labels)))


@pytest.mark.parametrize("anchor", [-1, 5])
def test_an_anchor_out_of_range_is_an_error(anchor):
    with pytest.raises(ValueError, match=r"anchors.*out of range"):
        lk.sample_hard_negatives(*torch.zeros(4, 5, dtype=torch.int64), anchors=torch.tensor([anchor]))
