"""`episodic_pool` and `PoolState`."""

import io
import math

import kernel_cases as cases
import kernel_oracles as oracles
import pytest
import torch
from kernel_accuracy import assert_identical, assert_near, check, each, evaluate, every_dtype, every_dtype_sanitizing
from torch.utils import _pytree as pytree

import lasar_kernels as lk

SHAPES = {  # B, T, N, D, H
    "streaming_step": (1, 1, 70, cases.WIDE, 8),
    "tails_in_every_loop": (2, 3, 37, cases.WIDE, 5),
    "one_token_a_frame": (1, 35, 1, cases.WIDTH, 1),
    "more_heads_than_a_tile": (1, 2, 9, cases.WIDTH, 19),
    "whole_tiles": (1, 2, 64, 128, 16),
    "one_long_frame": (1, 1, 600, cases.WIDTH, 3),
}


@every_dtype_sanitizing("bf16")
@each("shape", SHAPES)
def test_shapes(backend, shape, dtype):
    check(cases.pool(*shape, masked=shape[0] > 1, resumed=shape[1] == 1).to(backend.device, dtype))


@every_dtype
def test_any_split_gives_the_same_values_and_gradients(backend, dtype):
    case = cases.pool(T=5, masked=True, decay=0.8)
    case.inputs["mask"][0, :2] = False  # The first calls hand on a state that is still empty.
    check(case.to(backend.device, dtype), function=cases.pool_in_chunks([1, 0, 1, 3]))


@each("outputs", {"mean": ("mean",), "log_weight": ("log_weight",)})
def test_a_loss_on_the_state_alone(backend, outputs):
    case = cases.pool(resumed=True).to(backend.device)
    check(cases.Case(case.function, case.oracle, case.inputs, case.data, (outputs,)))


@pytest.mark.parametrize("decay", [0.5, 1e-30])
def test_decay_also_ages_the_past_across_empty_frames(backend, decay):
    case = cases.pool(T=4, masked=True, resumed=True, decay=decay)
    case.inputs["mask"][:, 1:3] = False
    check(case.to(backend.device))


def test_zeros_until_a_token_is_kept(backend):
    case = cases.pool(masked=True)
    case.inputs["mask"][0, :2] = case.inputs["mask"][1] = False
    results = check(case.to(backend.device))
    assert not results["pooled"][0, :2].any() and not results["pooled"][1].any()
    assert results["log_weight"][1].isneginf().all()


@every_dtype
def test_large_scores_do_not_overflow(backend, dtype):
    """Scores near ±300, rising in one episode and falling in the other."""
    case = cases.pool(T=4)
    case.inputs["queries"][:, 0] = 4
    case.inputs["tokens"][..., 0] = torch.tensor([[-75, -25, 25, 75], [75, 25, -25, -75]])[..., None]
    case = case.to(backend.device, dtype)
    check(case, ill_conditioned=True, frozen=["queries"])


@every_dtype
def test_tokens_far_from_the_origin(backend, dtype):
    case = cases.pool(N=20)
    check(case.but(tokens=case.inputs["tokens"] + 4).to(backend.device, dtype), ill_conditioned=True)


@every_dtype
def test_masked_nan_and_inf_reach_nothing(backend, dtype):
    case = cases.pool(masked=True, resumed=True).to(backend.device, dtype)
    tokens, mask = case.inputs["tokens"], case.inputs["mask"]
    mask[0, 1] = False
    garbage = tokens.new_tensor([math.nan, math.inf, -math.inf]).repeat(cases.WIDTH // 3)
    results = evaluate(case.but(tokens=tokens.where(mask[..., None], garbage)))
    assert_identical(results, evaluate(case))
    assert not results["d(pooled+mean+log_weight)/d(tokens)"][~mask].any()


@pytest.mark.parametrize("frame", [0, 1])
def test_kept_nan_shows_from_its_frame_on_and_in_its_episode_only(backend, frame):
    case = cases.pool().to(backend.device)
    case.inputs["tokens"][0, frame, 2, 3] = math.nan
    results = case()
    pooled = results["pooled"]
    assert pooled[0, frame:].isnan().all() and results["mean"][0].isnan().all()
    assert pooled[0, :frame].isfinite().all() and pooled[1].isfinite().all()


def test_a_step_still_registers_after_a_very_long_past(backend):
    """The past outweighs the frame by 10⁹, which float32 cannot add."""
    case = cases.pool(T=1, resumed=True)
    case = case.but(log_weight=case.inputs["log_weight"] + 21).to(backend.device)
    before = case.inputs
    expected = oracles.pool(**{name: value.double() for name, value in before.items()})
    for name in ("mean", "log_weight"):
        assert_near(case()[name] - before[name], expected[name] - before[name], torch.float16)


@pytest.mark.parametrize("frames_a_call", [100_000, 1])
def test_no_drift_over_100_000_steps(device, frames_a_call):
    if device == "cuda":  # Launches alone would take 20 s. Each frame is still a step of the kernel's recurrence.
        frames_a_call = max(frames_a_call, 10)
    tokens, queries = torch.randn(1, 100_000, 2, cases.WIDTH) + 1, torch.randn(3, cases.WIDTH) / 10
    flat = tokens[0].flatten(0, 1).double()
    expected = (queries.double() @ flat.T).softmax(-1) @ flat
    state, queries = None, queries.to(device)
    with torch.inference_mode():
        for frames in tokens.to(device).split(frames_a_call, 1):
            pooled, state = lk.episodic_pool(frames, queries, state=state)
    assert (pooled[0, -1].cpu() - expected).norm() / expected.norm() < 1e-6
    assert state.mean.shape == (1, 3, cases.WIDTH)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_offsets_past_two_to_the_31(fast_backend, axis):
    """A view of 4 GB of address space, of which a few pages are ever touched."""
    case = cases.pool(3, 3, 3).to(fast_backend.device, torch.bfloat16)
    tokens = case.inputs["tokens"]
    strides = list(tokens.stride())
    strides[axis] = 2**30 + 16
    check(case.but(tokens=tokens.new_empty(2**31 + 4096).as_strided(tokens.shape, strides).copy_(tokens)))


@pytest.fixture
def stream(device):
    case = cases.pool(B=3).to(device)
    tokens, queries = case.inputs["tokens"], case.inputs["queries"].requires_grad_()
    return (lambda rows=..., **options: lk.episodic_pool(tokens[rows], queries, **options)[0]), lk.episodic_pool(
        tokens.flip(0), queries
    )[1]


def test_an_empty_state_is_no_state(stream, device):
    pool, _ = stream
    assert_near(pool(state=lk.PoolState.empty(3, 3, cases.WIDTH, device=device)), pool())


def test_reset_forgets_only_the_finished_episodes_even_after_nan(stream, device):
    pool, state = stream
    done = torch.tensor([False, True, False], device=device)
    spoiled = pytree.tree_map(lambda leaf: leaf.index_fill(0, done.nonzero()[0], math.nan), state)
    assert_near(pool(state=spoiled.reset(done)), pool().where(done[:, None, None, None], pool(state=state)))
    assert spoiled.mean[1].isnan().all()


@each("index", {"integer": 1, "slice": slice(1, 3), "list": [2, 0], "mask": torch.tensor([True, False, True])})
def test_indexing_selects_episodes(stream, index):
    pool, state = stream
    rows = torch.arange(3)[index].reshape(-1)
    assert len(state[index]) == len(rows)
    assert_near(pool(rows, state=state[index]), pool(state=state)[rows])


def test_state_is_a_pytree_that_detaches_moves_and_saves(stream):
    _, state = stream
    leaves, structure = pytree.tree_flatten(state)
    assert len(leaves) == 2 and pytree.tree_unflatten(leaves, structure).mean is state.mean
    assert state.mean.requires_grad and not any(leaf.requires_grad for leaf in pytree.tree_leaves(state.detach()))
    assert all(leaf.is_meta for leaf in pytree.tree_leaves(state.to("meta")))
    file = io.BytesIO()
    torch.save(state.detach(), file)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=True).mean, state.mean)
