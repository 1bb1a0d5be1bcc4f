"""What holds for every op on every back end."""

import kernel_cases as cases
import torch
from kernel_accuracy import (
    DTYPES,
    LAYOUTS,
    assert_identical,
    assert_near,
    check,
    each,
    evaluate,
    every_dtype_sanitizing,
    is_float,
)

every_op = each("make", cases.EVERY_OP)
every_kernel = each("make", cases.EVERY_KERNEL)
half_dtypes = each("dtype", {name: DTYPES[name] for name in ("bf16", "fp16")})


@every_dtype_sanitizing("fp32")
@every_op
def test_outputs_and_gradients_match_float64(backend, make, dtype):
    case = make().to(backend.device, dtype)
    results = check(case)
    wanted = {"pooled": dtype, "output": dtype, "indices": torch.int64, "mean": torch.float64}
    for name in ("loss", "codebook", "commitment", "usage", "entropy", *wanted):
        assert name not in results or results[name].dtype == wanted.get(name, torch.float32)


@every_op
def test_float64_takes_the_plain_path_and_equals_the_oracle(make):
    case = make().to("cpu", torch.float64)
    check(case.but(**{name: value.double() for name, value in case.inputs.items() if is_float(value)}))


@half_dtypes
@every_kernel
def test_half_activations_with_float32_parameters_under_autocast(backend, make, dtype):
    case = make().to(backend.device, dtype, torch.float32)

    def autocast(**inputs):
        with torch.autocast(backend.device, dtype):
            return case.function(**inputs)

    check(case, function=autocast)


@every_kernel
def test_autocast_does_not_lower_the_precision_of_float32_inputs(backend, make):
    case = make().to(backend.device)
    check(case, function=torch.autocast(backend.device, torch.bfloat16)(case.function))


@every_kernel
def test_float32_activations_with_half_parameters(fast_backend, make):
    check(make().to(fast_backend.device, torch.float32, torch.bfloat16))


@every_kernel
def test_inference_gives_the_training_values(backend, make):
    case = make().to(backend.device)
    training = evaluate(case)
    with torch.inference_mode():
        for name, value in case().items():
            assert_near(value, training[name])


@each("make", {name: cases.EVERY_OP[name] for name in ("pool_resumed", "attention", "vq", "in_batch", "info_nce")})
def test_any_one_input_may_be_the_only_one_with_a_gradient(fast_backend, make):
    case = make().to(fast_backend.device)
    names = {name for name, value in case.inputs.items() if is_float(value)}
    for name in names:
        check(case, frozen=names - {name})


def test_a_temperature_learns_from_frozen_features(fast_backend):
    check(cases.EVERY_OP["grouped_mean"]().to(fast_backend.device), frozen=["features"])


@each("layout", LAYOUTS)
@every_kernel
def test_strided_inputs_and_upstream_gradients(backend, make, layout):
    case = make().to(backend.device)
    check(case.but(**{k: layout(v) for k, v in case.inputs.items() if torch.is_tensor(v)}), layout=layout)


@every_kernel
def test_expanded_inputs_and_upstream_gradients(backend, make):
    case = make().to(backend.device)
    first = case.inputs[case.data[0]]
    case = case.but(**{case.data[0]: first[:1].expand_as(first)})

    def summed(function):  # The gradient of a sum is one expanded number.
        return lambda **inputs: {k: v.sum() if is_float(v) else v for k, v in function(**inputs).items()}

    check(cases.Case(summed(case.function), summed(case.oracle), case.inputs, case.data, case.losses))


def test_a_lazily_negated_input(backend):
    case = cases.lookup().but(x=torch.tensor([[1j]]), codes=torch.tensor([[1.0], [-1.0]]).to(backend.device))
    assert case.but(x=case.inputs["x"].to(backend.device).conj().imag)()["indices"].tolist() == [1]


@every_kernel
def test_inputs_are_left_unchanged(backend, make):
    case = make().to(backend.device)
    before = {name: value.clone() for name, value in case.inputs.items() if torch.is_tensor(value)}
    evaluate(case)
    assert_identical({name: case.inputs[name] for name in before}, before)


ONES = {
    "pool": lambda: cases.pool(1, 1, 1, 1, 1, resumed=True),
    "attention": lambda: cases.attention(1, 1, 1, return_nearest=True),
    "lookup": lambda: cases.lookup(1, 1, 1),
    "vq": lambda: cases.vq(1, 1, 1),
    "hard_negative": lambda: cases.hard_negative(1, 1, 1, 1, in_batch=True),
    "grouped": lambda: cases.grouped(1, 1),
    "info_nce": lambda: cases.info_nce(1, 1, 1, mode="unpaired"),
}


@each("make", ONES)
def test_every_size_is_one(backend, make):
    check(make().to(backend.device), floor=1.0)


ZEROS = {
    "pool_B": lambda: cases.pool(B=0, masked=True, resumed=True),
    "pool_N": lambda: cases.pool(N=0, masked=True, resumed=True, decay=0.5),
    "pool_D": lambda: cases.pool(D=0),
    "pool_H": lambda: cases.pool(H=0),
    "attention_R": lambda: cases.attention(0, return_nearest=True),
    "lookup_R": lambda: cases.lookup(0),
    "vq_R": lambda: cases.vq(0, masked=True),
    "hard_negative_M": lambda: cases.hard_negative(M=0, in_batch=True),
    "hard_negative_n": lambda: cases.hard_negative(n=0),
    "info_nce_M": lambda: cases.info_nce(M=0, mode="unpaired"),
    "paired_M": lambda: cases.info_nce(M=0, mode="paired"),
}


@each("make", ZEROS)
def test_a_size_is_zero(backend, make):
    check(make().to(backend.device), floor=1.0)


@every_op
def test_no_rows_or_frames_give_zero_losses_and_gradients(backend, make):
    case = make(0).to(backend.device)
    for name, value in evaluate(case).items():
        if "mean" not in name and "log_weight" not in name:
            assert not value.any(), name


LARGE = {
    "pool": lambda: cases.pool(2, 40, 50, cases.WIDE, 8, masked=True, resumed=True),
    "attention": lambda: cases.attention(3000, 70, cases.WIDE, return_nearest=True),
    "vq": lambda: cases.vq(3000, 70, cases.WIDE, masked=True),
    "hard_negative": lambda: cases.hard_negative(600, 20, cases.WIDE, in_batch=True, **cases.learned()),
    "grouped": lambda: cases.grouped(1100, cases.WIDE, **cases.learned()),
}


@each("dtype", {name: DTYPES[name] for name in ("fp32", "bf16")})
@each("make", LARGE)
def test_the_same_inputs_give_the_same_bits(device, make, dtype):
    """Large enough for many threads or programs to add into the same rows."""
    case = make().to(device, dtype)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        first = check(case)
        for _ in range(3):
            assert_identical(evaluate(case), first)
    finally:
        torch.set_num_threads(threads)
