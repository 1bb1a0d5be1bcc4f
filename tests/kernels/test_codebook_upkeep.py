"""Codebooks start from data and restart dead codes, the same on every rank."""

import copy
import math
import os
import sys

import kernel_oracles as oracles
import pytest
import torch
import torch.distributed as dist
from kernel_accuracy import assert_near, each
from kernel_cases import CODES, WIDTH
from torch.utils.checkpoint import checkpoint

import lasar_kernels as lk

every_codebook = each(
    "make",
    {
        "quantizer": lambda **options: lk.nn.VectorQuantizer(WIDTH, CODES, **options),
        "atlas": lambda **options: lk.nn.Atlas(WIDTH, CODES, 3, **options),
    },
)


def quantize(module, x, mask=None):
    if isinstance(module, lk.nn.VectorQuantizer):
        return module(x, mask)[1:]
    return module.vq_loss(x, mask)[:2]


def sources(codes, rows):
    """For each code that is a copy of a row, that row's index."""
    return (codes[:, None] == rows).all(-1).nonzero()[:, 1].tolist()


@every_codebook
def test_the_first_batch_gives_distinct_kept_finite_rows(device, make):
    module, x = make().to(device), torch.randn(60, WIDTH, device=device) + 5
    mask = torch.arange(60, device=device) % 2 == 0
    x[1] = math.nan
    indices, _ = quantize(module, x, mask)
    rows = sources(module.codes, x)
    assert len(set(rows)) == CODES and mask[rows].all()
    assert torch.equal(indices, oracles.vq(x, module.codes, mask)["indices"])


@every_codebook
def test_an_overflowed_batch_does_not_spoil_the_codes(device, make):
    module = make().to(device)
    quantize(module, torch.full((30, WIDTH), math.inf, device=device))
    assert module.codes.isfinite().all()


@every_codebook
def test_small_and_empty_batches_start_the_codes_bit_by_bit(device, make):
    module, x = make().to(device), torch.randn(20, WIDTH, device=device)
    for rows in x.split([0, 5, 5, 10]):
        quantize(module, rows)
    assert len(set(sources(module.codes, x))) == CODES


@every_codebook
def test_only_codes_idle_for_patience_calls_restart(device, make):
    module, x = make(patience=3).to(device), torch.randn(40, WIDTH, device=device)
    codes = x[:CODES].clone()
    codes[:4] += 100
    module.set_codes(codes)
    for _ in range(3):
        quantize(module, x)
        assert torch.equal(module.codes, codes)
    quantize(module, x)
    assert len(sources(module.codes[:4], x)) == 4 and torch.equal(module.codes[4:], codes[4:])


@every_codebook
def test_endless_patience_still_starts_from_data(make):
    module, x = make(patience=sys.maxsize), torch.randn(40, WIDTH)
    quantize(module, x)
    assert len(sources(module.codes, x)) == CODES


@every_codebook
def test_eval_frozen_and_reloaded_codes_stay(make):
    trained, reloaded = make(), make()
    quantize(trained, torch.randn(40, WIDTH))
    reloaded.load_state_dict(trained.state_dict())
    for module in (make().eval(), make().requires_grad_(False), reloaded):
        before = module.codes.clone()
        quantize(module, torch.randn(40, WIDTH))
        assert torch.equal(module.codes, before)


@every_codebook
def test_codes_loaded_without_their_usage_stay(make):
    module, codes = make(), torch.randn(CODES, WIDTH)
    module.load_state_dict({"codes": codes}, strict=False)
    quantize(module, torch.randn(40, WIDTH))
    assert torch.equal(module.codes, codes)


@every_codebook
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_neither_upkeep_nor_gradients(device, make, reentrant):
    plain = make(patience=1).to(device)
    repeated = copy.deepcopy(plain)
    for step, rows in enumerate([5, 40, 40, 40]):
        x = torch.randn(rows, WIDTH, device=device, requires_grad=True)
        torch.manual_seed(step)
        quantize(plain, x)[1].backward()
        torch.manual_seed(step)
        checkpoint(quantize, repeated, x, use_reentrant=reentrant)[1].backward()
        assert torch.equal(repeated.codes, plain.codes) and torch.equal(repeated.idle, plain.idle)
        assert_near(repeated.codes.grad, plain.codes.grad)


def test_a_restart_leaves_the_gradient_of_an_earlier_read_intact():
    atlas, x = lk.nn.Atlas(WIDTH, CODES, 3), torch.randn(40, WIDTH)
    expected = torch.autograd.grad(atlas(x).square().sum(), list(atlas.parameters()))
    loss = atlas(x).square().sum()
    atlas.vq_loss(x)
    for actual, wanted in zip(torch.autograd.grad(loss, list(atlas.parameters())), expected, strict=True):
        assert_near(actual, wanted)


@every_codebook
def test_training_recovers_from_a_collapse(make):
    module, centres = make(patience=3), torch.randn(CODES, WIDTH) * 3 + 10
    module.set_codes(torch.randn(CODES, WIDTH) * 0.02)
    optimizer, losses = torch.optim.Adam([module.codes], lr=0.1), []
    for _ in range(60):
        indices, loss = quantize(module, centres.repeat(8, 1) + torch.randn(8 * CODES, WIDTH) * 0.3)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert len(indices.unique()) >= CODES - 2 and losses[-1] < losses[0] / 30


def test_the_quantizer_returns_exact_codes_and_passes_gradients_straight_through(device):
    module = lk.nn.VectorQuantizer(WIDTH, CODES).to(device)
    x = torch.randn(40, WIDTH, device=device).index_fill(0, torch.tensor(3, device=device), math.nan).requires_grad_()
    mask = ~x.isnan().any(-1)
    quantized, indices, loss = module(x, mask)
    assert torch.equal(quantized, module.codes[indices] * mask[:, None]) and indices[3] == -1
    assert torch.equal(
        torch.autograd.grad(quantized.sum(), x, retain_graph=True)[0], mask[:, None].expand_as(x).float()
    )
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(loss, [x, module.codes]))


def test_half_precision_codes_get_the_gradient_of_all_their_rows(device):
    module = lk.nn.VectorQuantizer(WIDTH, 2).to(device, torch.bfloat16)
    module.set_codes(torch.randn(2, WIDTH))
    x, codes = torch.randn(25_000, WIDTH).to(module.codes), module.codes.double()
    (expected,) = torch.autograd.grad(oracles.vq(x.double(), codes)["codebook"], codes)
    assert_near(torch.autograd.grad(module(x)[2], module.codes)[0], expected, torch.bfloat16)


@every_codebook
def test_upkeep_compiles_into_one_graph(device, make):
    torch.compiler.reset()
    module, x = make().to(device), torch.randn(40, WIDTH, device=device)
    _, loss = torch.compile(quantize, fullgraph=True, dynamic=True, backend="aot_eager")(module, x)
    loss.backward()
    assert len(set(sources(module.codes, x))) == CODES


@every_codebook
def test_upkeep_never_waits_for_the_device(gpu, make):
    module, x = make().to(gpu), torch.randn(40, WIDTH, device=gpu)
    quantize(module, x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        quantize(module, x, x[:, 0] < 99)
    module.reset_parameters()
    graph.replay()
    assert len(set(sources(module.codes, x))) == CODES


def _train_on_two_ranks(rank, rendezvous):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=2)
    batches = torch.randn(2, 40, WIDTH, generator=torch.Generator().manual_seed(0))
    for sharded in (False, True):
        torch.manual_seed(rank)
        quantizer = lk.nn.VectorQuantizer(WIDTH, CODES)
        if sharded:
            model = fully_shard(quantizer, mesh=init_device_mesh("cpu", (2,)))
        else:
            model = torch.nn.parallel.DistributedDataParallel(quantizer)
        for _ in range(2):
            model(batches[rank])[2].backward()
        codes = quantizer.codes.full_tensor() if sharded else quantizer.codes
        outcome = sources(codes, batches.flatten(0, 1)), quantizer.idle.tolist()
        outcomes = [None, None]
        dist.all_gather_object(outcomes, outcome)
        assert outcomes[0] == outcomes[1]
        assert len(set(outcome[0])) == CODES and {row // 40 for row in outcome[0]} == {0, 1}

    # FSDP refills the same storage with each version of the weights.
    torch.manual_seed(0)
    plain = lk.nn.Atlas(WIDTH, CODES, 3)
    sharded = fully_shard(copy.deepcopy(plain), mesh=init_device_mesh("cpu", (2,)), reshard_after_forward=True)
    with torch.no_grad():
        for _ in range(2):
            assert_near(sharded(batches[rank]), plain(batches[rank]))
            sharded.codes.mul_(2), plain.codes.mul_(2)
    dist.barrier()
    os._exit(0)  # A gloo thread that is still freeing a tensor as Python shuts down would abort the process.


def test_ranks_agree_under_ddp_and_fsdp(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torch.multiprocessing.spawn(_train_on_two_ranks, (f"file://{tmp_path}/rendezvous",), nprocs=2)


@pytest.mark.parametrize("rows", [0, 3072, 3073])  # CUDA sums a code's gradients in another way above 3072.
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("dtype", "codes_dtype"),
    [(torch.bfloat16, torch.bfloat16), (torch.bfloat16, torch.float32), (torch.float16, torch.float16)],
)
def test_a_quantizer_trains_in_half_precision_as_its_reference_does(device, dtype, codes_dtype, masked, rows):
    module = lk.nn.VectorQuantizer(WIDTH, 2).to(device, codes_dtype)
    module.set_codes(torch.randn(2, WIDTH))
    x = (torch.randn(rows, WIDTH, device=device) + 1).to(dtype)
    mask = torch.rand(rows, device=device) < 0.7 if masked else None
    x = (x.where(mask[:, None], torch.nan) if masked else x).requires_grad_()
    upstream = torch.randn_like(x) / 64

    def results():
        quantized, indices, loss = module(x, mask)
        scale = torch.full_like(loss, 1024)
        return quantized, indices, loss, *torch.autograd.grad([quantized, loss], [x, module.codes], [upstream, scale])

    ours = results()
    with lk.use_backend("reference"):
        expected = results()
    torch.testing.assert_close(ours[:2], expected[:2], rtol=0, atol=0)
    for mine, other in zip(ours[2:], expected[2:], strict=True):
        assert (mine.double() - other.double()).norm() <= torch.finfo(dtype).eps * other.double().norm()


def test_the_quantizer_has_the_same_gradient_under_torch_func(device):
    module = lk.nn.VectorQuantizer(WIDTH, CODES).to(device).requires_grad_(False)
    x = torch.randn(40, WIDTH, device=device, requires_grad=True)
    torch.testing.assert_close(torch.func.grad(lambda x: module(x)[2])(x), torch.autograd.grad(module(x)[2], x)[0])
