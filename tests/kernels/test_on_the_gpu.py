"""What only a GPU can show: full sizes, CUDA graphs, large grids and offsets, TF32 and device assertions."""

import subprocess
import sys
from pathlib import Path

import kernel_cases as cases
import kernel_oracles as oracles
import pytest
import torch
from kernel_accuracy import assert_identical, assert_near, check, each, evaluate, every_dtype, relative_error

import lasar_kernels as lk

FULL_SIZE = {
    "pool": lambda: cases.pool(2, 64, 196, 1152, 8),
    "step": lambda: cases.pool(1, 1, 196, 1152, 8, resumed=True),
    "lookup": lambda: cases.lookup(12_544, 512, 1152),
    "vq": lambda: cases.vq(12_544, 512, 1152),
    "attention": lambda: cases.attention(3136, 512, 1152, heads=8),
    "read_and_lookup": lambda: cases.attention(3136, 512, 1152, return_nearest=True),
    "hard_negative": lambda: cases.hard_negative(512, 4096, 3584, 32, in_batch=True),
    "grouped": lambda: cases.grouped(2500, 1152),
}
WIDEST = {
    "pool": lambda: cases.pool(2, 3, 50, 4096, 8, masked=True),
    "attention": lambda: cases.attention(70, 70, 4096, return_nearest=True),
    "vq": lambda: cases.vq(70, 70, 4096),
    "hard_negative": lambda: cases.hard_negative(70, 70, 4096, in_batch=True),
}
MANY_ROWS = {  # CUDA limits a grid's second and third axes to 65,535.
    "pool_batch": lambda: cases.pool(70_000, 2, 2),
    "pool_tokens": lambda: cases.pool(1, 1, 70_000),
    "attention": lambda: cases.attention(70_000, heads=3, return_nearest=True),
    "vq": lambda: cases.vq(70_000, masked=True),
    "bank": lambda: cases.hard_negative(7, 70_000),
    "columns": lambda: cases.info_nce(7, 70_000, mode="unpaired"),
}


@every_dtype
@each("make", FULL_SIZE)
def test_full_size(gpu, make, dtype):
    case = make().to(gpu, dtype)
    check(case)
    assert_identical(evaluate(case), evaluate(case))


@each("dtype", {"fp32": torch.float32, "bf16": torch.bfloat16})
@each("make", WIDEST)
def test_width_4096(gpu, make, dtype):
    check(make().to(gpu, dtype))


@each("make", MANY_ROWS)
def test_batches_past_65_535(gpu, make):
    check(make().to(gpu))


def test_anchors_past_65_535(gpu):
    """Copies of a small problem, which the oracle can afford, each with its own rows of the bank."""
    small = cases.hard_negative(7, 11, reduction="sum").to(gpu)
    copies = {name: torch.cat([value] * 10_000) for name, value in small.inputs.items() if torch.is_tensor(value)}
    starts = torch.arange(70_000, device=gpu) // 7 * 11
    copies["positives"] += starts * (copies["positives"] >= 0)
    copies["negatives"] += starts[:, None] * (copies["negatives"] >= 0)
    actual, expected = evaluate(small.but(**copies)), check(small)
    for name in ("d(loss)/d(anchors)", "d(loss)/d(bank)"):
        assert_near(actual[name], expected[name].repeat(10_000, 1))


@each("make", cases.EVERY_OP)
def test_a_cuda_graph_captures_forward_and_backward(gpu, make):
    case, graph, side = make().to(gpu), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        evaluate(case)
    with torch.cuda.graph(graph):
        captured = evaluate(case)
    for name, value in make().inputs.items():
        if torch.is_tensor(value):
            case.inputs[name].copy_(value)
    graph.replay()
    assert_identical(captured, evaluate(case))


def test_a_cuda_graph_captures_the_sampler(gpu):
    labels, graph = torch.zeros(4, 50, dtype=torch.int64, device=gpu), torch.cuda.CUDAGraph()
    lk.sample_hard_negatives(*labels)
    with torch.cuda.graph(graph):
        positives, _ = lk.sample_hard_negatives(*labels)
    rows = torch.arange(50, device=gpu)
    labels[0] = rows // 2
    graph.replay()
    assert torch.equal(positives, rows ^ 1)


@pytest.mark.parametrize("name", ["pool_resumed", "read_and_lookup", "vq", "in_batch", "grouped_mean"])
def test_a_new_size_compiles_no_kernel(gpu, name, monkeypatch):
    """Triton would specialise on a size that is 1 or a multiple of 16."""
    from triton import knobs

    make, compiled = cases.EVERY_OP[name], []
    evaluate(make(13).to(gpu))
    monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", lambda **details: compiled.append(details["repr"]))
    for size in (1, 12, 16, 37, 300):
        evaluate(make(size).to(gpu))
    assert not compiled


def past_two_to_the_31(tail):
    """Zeros, with `tail` as the last rows, all of which lie past element 2³¹."""
    rows = 2**31 // tail[0].numel() + 1 + len(tail)
    whole = tail.new_zeros(rows, *tail.shape[1:])
    whole[-len(tail) :] = tail
    return whole.requires_grad_()


@pytest.mark.parametrize("name", ["pool", "attention", "vq", "hard_negative"])
def test_offsets_past_two_to_the_31(gpu, name):
    """The last rows of a 4 GB operand, and their gradients, are those of the same rows alone."""
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GB of free GPU memory")
    case = WIDEST[name]().to(gpu, torch.bfloat16)
    operand = "bank" if name == "hard_negative" else case.data[0]
    tail = case.inputs[operand].requires_grad_()
    whole = past_two_to_the_31(tail.detach())
    start, changes = len(whole) - len(tail), {operand: whole}
    if name == "pool":
        changes["mask"] = torch.cat([case.inputs["mask"][:1].expand(start, -1, -1), case.inputs["mask"]])
    elif name == "vq":
        changes["mask"] = torch.arange(len(whole), device=gpu) >= start
    elif name == "hard_negative":
        changes |= {key: case.inputs[key] + start * (case.inputs[key] >= 0) for key in ("positives", "negatives")}

    results = []
    for call, leaf in ((case.but(**changes), whole), (case, tail)):
        outputs = call()
        output = outputs[case.losses[-1][0]]
        output = output[-len(tail) :] if output.ndim else output
        (grad,) = torch.autograd.grad(output.float().square().sum(), leaf)
        indices = outputs.get("indices", tail.new_zeros(len(tail)))[-len(tail) :]
        results.append((output.detach().clone(), grad[-len(tail) :].clone(), indices.clone()))
        del outputs, output, grad
    assert torch.equal(results[0][2], results[1][2])
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected, torch.bfloat16)


@pytest.mark.parametrize("name", ["attention", "grouped"])
def test_tf32_follows_the_matmul_precision_setting(gpu, name):
    case = FULL_SIZE[name]().to(gpu)
    strict = check(case)
    torch.set_float32_matmul_precision("high")
    try:
        relaxed = evaluate(case)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert 2e-5 < max(relative_error(relaxed[key], strict[key]) for key in strict) < 5e-3


def test_the_lookup_stays_exact_under_tf32(gpu):
    x, codes = (rows + 300 for rows in FULL_SIZE["lookup"]().to(gpu).inputs.values())
    torch.set_float32_matmul_precision("medium")
    try:
        found = lk.nearest_code(x, codes), lk.vq_loss(x, codes).indices
        found += (lk.atlas_attention(x, codes, codes, return_nearest=True)[1],)
    finally:
        torch.set_float32_matmul_precision("highest")
    expected = oracles.nearest(x, codes)["indices"]
    assert all(torch.equal(indices, expected) for indices in found)


@each("make", cases.EVERY_KERNEL)
def test_the_reference_also_runs_there(gpu, make):
    with lk.use_backend("reference"):
        check(make().to(gpu))


@each("make", cases.EVERY_KERNEL)
def test_the_tensors_device_is_used_and_not_the_current_one(gpu, make):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    check(make().to("cuda:1"))


def test_an_index_out_of_range_is_a_device_assertion(gpu):
    """In a process of its own, which the assertion leaves without a GPU."""
    code = """
import torch, lasar_kernels as lk
rows, index = torch.randn(4, 24, device="cuda"), torch.tensor([0, 1, 2, 2**40], device="cuda")
lk.hard_negative_info_nce(rows, rows, index, index[:, None]).item()
"""
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(lk.__file__).parents[1], capture_output=True, text=True
    )
    output = done.stdout + done.stderr
    assert done.returncode != 0 and "device-side assert" in output and "illegal memory access" not in output
