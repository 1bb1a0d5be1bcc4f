"""Errors of outputs and gradients against float64 on the same values."""

import math

import pytest
import torch

LIMITS = {torch.float64: 1e-10, torch.float32: 2e-5, torch.bfloat16: 1e-2, torch.float16: 2e-3}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def each(argument, table):
    """Parametrize over a dict's values, with its keys as the ids."""
    return pytest.mark.parametrize(argument, list(table.values()), ids=list(table))


every_dtype = each("dtype", DTYPES)


def every_dtype_sanitizing(chosen):
    """`every_dtype`, with one of them marked for compute-sanitizer, under which tests are slow."""
    marks = {chosen: pytest.mark.sanitizer}
    return pytest.mark.parametrize("dtype", [pytest.param(v, id=k, marks=marks.get(k, ())) for k, v in DTYPES.items()])


def relative_error(actual, expected, floor=0.0):
    """‖actual − expected‖ / max(‖expected‖, floor). Equal infinities agree, and NaN never does."""
    assert actual.shape == expected.shape
    actual, expected = actual.detach().to(expected.device, torch.float64), expected.detach().double()
    difference = (actual - expected).where(actual != expected, 0).norm().nan_to_num(math.inf, math.inf).item()
    scale = max(expected.nan_to_num(0, 0, 0).norm().item(), floor)
    return difference / scale if scale else math.inf if difference else 0.0


def assert_near(actual, expected, dtype=torch.float32):
    assert relative_error(actual, expected) <= LIMITS[dtype]


def assert_identical(actual, expected):
    """Dicts of tensors with the same values, none of them NaN."""
    assert actual.keys() == expected.keys()
    assert not [name for name in expected if not torch.equal(actual[name], expected[name])]


def is_float(value):
    return torch.is_tensor(value) and value.is_floating_point()


def sliced(tensor):
    """Unit stride in the last dimension only, at an odd offset, surrounded by NaN."""
    padded = tensor.new_full([size + 3 for size in tensor.shape], torch.nan if is_float(tensor) else 1)
    return padded[tuple(slice(1, size + 1) for size in tensor.shape)].copy_(tensor)


def transposed(tensor):
    order = list(reversed(range(tensor.ndim)))
    return tensor.permute(order).contiguous().permute(order)


def misaligned(tensor):
    """Contiguous, but one element past an aligned address."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


LAYOUTS = {"sliced": sliced, "transposed": transposed, "misaligned": misaligned}


def upstream(output, position):
    """A fixed gradient that every dtype holds exactly, and that differs for each output of a call."""
    if output.ndim == 0:
        return torch.full_like(output, 1 + position / 2)
    steps = torch.arange(output.numel(), device=output.device) + position
    return ((steps * 7919 % 251 * (steps % 13 + 1) % 61 - 30.5) / 16).view(output.shape).to(output.dtype)


def evaluate(case, *, function=None, frozen=(), scales=None, layout=lambda grad: grad):
    """The outputs by name, and the gradients as "d(outputs)/d(input)". `scales` multiply each loss."""
    leaves = {
        name: value.detach().requires_grad_()
        for name, value in case.inputs.items()
        if is_float(value) and name not in frozen
    }
    results = dict((function or case.function)(**case.inputs | leaves))
    for names in case.losses if leaves else ():
        label = f"d({'+'.join(names)})"
        scale = (scales or {}).get(label, 1)
        outputs = [results[name] for name in names if results[name].requires_grad]
        grads = [layout(upstream(results[n], i) * scale) for i, n in enumerate(names) if results[n].requires_grad]
        more = names != case.losses[-1]
        found = torch.autograd.grad(outputs, [*leaves.values()], grads, retain_graph=more, materialize_grads=True)
        results |= {f"{label}/d({name})": grad for name, grad in zip(leaves, found, strict=True)}
    return {name: value.detach() for name, value in results.items()}


def check(case, *, ill_conditioned=False, floor=0.0, frozen=(), **options):
    """Assert the contract's limits, for the least precise operand, and return the results.

    An `ill_conditioned` case may reach twice the error of the oracle in float32. `floor` is for sizes at which a true
    gradient cancels to 0, which leaves nothing for an error to be relative to.
    """
    dtypes = [case.inputs[name].dtype for name in case.data]
    limit = max(LIMITS[dtype] for dtype in dtypes)
    expected = _truth(case, torch.float64, frozen)
    scales = _loss_scales(case, expected) if torch.float16 in dtypes else {}
    actual = evaluate(case, frozen=frozen, scales=scales, **options)
    plain = _truth(case, torch.float32, frozen) if ill_conditioned else expected

    assert actual.keys() == expected.keys()
    failures = {}
    for name, truth in expected.items():
        if truth.is_floating_point():
            error = relative_error(actual[name].double() / scales.get(name.partition("/")[0], 1), truth, floor)
            if not error <= max(limit, 2 * relative_error(plain[name], truth, floor)) < math.inf:
                failures[name] = f"{error:.2e}"
        elif not torch.equal(actual[name], truth):
            failures[name] = f"{int((actual[name] != truth).sum())} differ"
    assert not failures, f"past the limit of {limit}: {failures}"
    return actual


def _truth(case, dtype, frozen):
    converted = case.but(**{name: value.to(dtype) for name, value in case.inputs.items() if is_float(value)})
    with torch.autocast(case.inputs[case.data[0]].device.type, enabled=False):
        return evaluate(converted, function=case.oracle, frozen=frozen)


def _loss_scales(case, expected):
    """As a gradient scaler would: powers of two that lift the gradients of float32 losses into float16's range."""
    scales = {}
    for names in case.losses:
        label = f"d({'+'.join(names)})"
        if not {"pooled", "output"} & set(names):
            grads = [expected[key] for name in case.data if (key := f"{label}/d({name})") in expected]
            largest = max([grad.abs().max().item() for grad in grads if grad.numel()], default=0)
            scales[label] = 2.0 ** min(round(math.log2(64 / largest)), 16) if largest else 1
    return scales
