"""Seeded draws of shapes, dtypes, strides, masks and splits."""

import kernel_cases as cases
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_accuracy import DTYPES, LAYOUTS, check


def draws(strategy):
    """Make a test of `strategy(draw, widths, codes, sizes)`, which returns a case. Triton is slower, and gets less."""

    def test(backend):
        compiles = backend.name == "triton"
        widths = st.sampled_from([cases.WIDTH, cases.WIDE]) if compiles else st.integers(2, 200)
        codes = st.sampled_from([cases.CODES, 70]) if compiles else st.integers(2, 150)
        sizes = st.integers(1, 9) if backend.interpreted else st.integers(1, 70)

        @settings(max_examples=3 if backend.interpreted else 8 if compiles else 25)
        @given(st.data(), st.sampled_from(list(DTYPES.values())), st.integers(0, 1000))
        def run(data, dtype, seed):
            torch.manual_seed(seed)
            case = strategy(data.draw, widths, codes, sizes).to(backend.device, dtype)
            layouts = st.sampled_from([torch.clone, *LAYOUTS.values()])
            strided = {name: data.draw(layouts)(value) for name, value in case.inputs.items() if torch.is_tensor(value)}
            check(case.but(**strided), layout=data.draw(layouts), floor=1.0)

        run()

    return test


def masks(draw, *shape):
    return draw(st.none() | st.sampled_from([0.0, 0.1, 0.7]).map(lambda share: torch.rand(shape) < share))


@draws
def test_pooling(draw, widths, codes, sizes):
    B, H, N = draw(st.integers(1, 3)), draw(st.sampled_from([1, 3, 8])), draw(sizes)
    chunks = draw(st.lists(st.integers(0, 3), min_size=1, max_size=3).filter(sum))
    options = {"resumed": draw(st.booleans()), "decay": draw(st.sampled_from([1.0, 0.7]))}
    case = cases.pool(B, sum(chunks), N, draw(widths), H, **options).but(mask=masks(draw, B, sum(chunks), N))
    return cases.Case(cases.pool_in_chunks(chunks), case.oracle, case.inputs, case.data, case.losses)


@draws
def test_attention(draw, widths, codes, sizes):
    D = draw(widths)
    heads = draw(st.sampled_from([heads for heads in (1, 3) if D % heads == 0]))
    return cases.attention(draw(sizes), draw(codes), D, heads=heads, return_nearest=draw(st.booleans()))


@draws
def test_vq(draw, widths, codes, sizes):
    R = draw(sizes)
    return cases.vq(R, draw(codes), draw(widths), mask=masks(draw, R))


@draws
def test_hard_negatives(draw, widths, codes, sizes):
    options = {"in_batch": draw(st.booleans()), "reduction": "none", "temperature": 0.3}
    return cases.hard_negative(draw(sizes), draw(sizes), draw(widths), draw(st.sampled_from([0, 5, 37])), **options)


@draws
def test_groups(draw, widths, codes, sizes):
    return cases.grouped(draw(sizes), draw(widths), reduction="none", temperature=0.3)
