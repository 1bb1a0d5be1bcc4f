"""Which calls go to flash-attn, and with what. Only the last test runs flash-attn itself."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from small_model import COLOURS, random_episode, random_frames, small_config, small_model
from torch.testing import assert_close

from lasar.model import EncoderConfig, Preprocessing, Stream, flash

VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 7}
SEMANTIC, GEOMETRIC = (
    EncoderConfig(architecture=VIT | family, preprocessing=Preprocessing((28, 28)))
    for family in ({"model_type": "siglip_vision_model", "vision_use_head": False}, {"model_type": "dinov2"})
)
CONFIG = small_config(lora_rank=2, semantic=SEMANTIC, geometric=GEOMETRIC, dtype="bfloat16")


def documented(query, key, value, softmax_scale, causal):
    """What flash-attn's documentation says that it computes."""
    queries, keys = query.shape[1], key.shape[1]
    mask = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries) if causal else None
    parts = (part.transpose(1, 2) for part in (query, key, value))
    return F.scaled_dot_product_attention(*parts, mask, scale=softmax_scale, enable_gqa=True).transpose(1, 2)


def stand_in(monkeypatch):
    """Puts that in the package's place, on the CPU, and returns a count of its calls."""
    calls = Counter()

    def flash_attn_func(query, key, value, *, softmax_scale, causal=False, deterministic=False):
        calls["causal" if causal else "full"] += 1
        return documented(query, key, value, softmax_scale, causal)

    def flash_attn_with_kvcache(query, key, value, *, cache_seqlens, softmax_scale, causal):
        calls["cache"] += 1
        assert cache_seqlens.dtype == torch.int32 and not query.requires_grad
        rows = zip(query.split(1), key.split(1), value.split(1), cache_seqlens, strict=True)
        return torch.cat([documented(q, k[:, :n], v[:, :n], softmax_scale, causal) for q, k, v, n in rows])

    package = SimpleNamespace(flash_attn_func=flash_attn_func, flash_attn_with_kvcache=flash_attn_with_kvcache)
    monkeypatch.setattr(flash, "_package", lambda: package)
    monkeypatch.setattr(flash, "_runs_on", lambda device: True)
    return calls


def outcomes(model):
    """Logits from two streamed rows that overrun the trunk, scores of options, and a training pass's gradients."""
    stream, logits = Stream(model, 2), []
    for step, frames in enumerate(random_frames(18).unflatten(0, (9, 2))):
        if step == 3:
            stream.reset(1, "go to the kitchen")
        logits.append(stream.step(frames, [step % 4, 1]))
    scores = torch.cat([stream.score(0, "what colour?", options) for options in (["dark blue"], ["dark blue"] * 2)])
    model.zero_grad()
    model([random_episode(model, 4)]).action_logits.square().sum().backward()
    return torch.cat(logits), scores, torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def assert_same_to_bf16(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours - theirs).norm() < 0.05 * theirs.norm()


def test_both_paths_give_the_same_results(monkeypatch):
    model = small_model(CONFIG)
    expected = outcomes(model)
    calls = stand_in(monkeypatch)
    assert_same_to_bf16(outcomes(model), expected)
    assert calls.keys() == {"full", "causal", "cache"}


def test_every_step_is_causal_as_a_cuda_graph_assumes(monkeypatch):
    stream = Stream(small_model(CONFIG, trainable=False), 2)
    calls, layers = stand_in(monkeypatch), CONFIG.reasoner.architecture["num_hidden_layers"]
    for step, frames in enumerate(random_frames(30).unflatten(0, (15, 2))):
        if step in (2, 9):
            stream.reset(step % 2, "go to the kitchen" if step == 2 else None)
        calls.clear()
        (stream.step if step % 3 else stream.observe)(frames, [1, 2])
        assert calls == {"full": 2, "cache": layers}
    calls.clear()
    stream.score(0, "what colour?", [*COLOURS, "living room"])  # its options are branches that do not see each other
    assert not calls


def test_a_mask_is_causal_in_any_order_of_keys_and_no_other_is(monkeypatch):
    stand_in(monkeypatch)
    torch.manual_seed(0)
    triangles = torch.stack([torch.ones(3, 8, dtype=torch.bool).tril(extra) for extra in (0, 4)])
    visible = triangles[..., torch.randperm(8)]
    query, (key, value) = torch.randn(2, 3, 4, 8), torch.randn(2, 2, 8, 2, 8)
    parts = (part.transpose(1, 2) for part in (query, key, value))
    expected = F.scaled_dot_product_attention(*parts, visible[:, None], scale=0.3, enable_gqa=True).transpose(1, 2)
    assert_close(flash.as_causal(visible)(query, key, value, 0.3), expected)
    for other in (triangles.triu(-1), triangles.flip(1), torch.ones_like(triangles)):
        assert flash.as_causal(other) is None


def test_what_flash_attn_cannot_take_is_left_to_sdpa(monkeypatch):
    short, long = (torch.zeros(1, length, 2, 8, dtype=torch.bfloat16) for length in (3, 5))
    assert not flash.can_take(short, long, long)  # on the CPU
    calls = stand_in(monkeypatch)
    assert flash.can_take(short, long, long)
    assert not flash.can_take(short.float(), long.float(), long.float())
    assert not flash.can_take(short, long.half(), long.half())
    assert not flash.can_take(short.clone().requires_grad_(), long, long)
    assert not flash.can_take(*[long.repeat(1, 1, 1, 33)] * 3)
    with flash.for_full_attention(long.device):
        for options in ({"attn_mask": torch.ones(2, 2) > 0}, {"is_causal": True}, {"dropout_p": 0.5}):
            F.scaled_dot_product_attention(long, long, long, **options)
    assert not calls


@pytest.mark.parametrize(
    ("installed", "capability", "used"), [(True, (8, 0), True), (True, (7, 5), False), (False, (9, 0), False)]
)
def test_it_needs_the_package_and_an_ampere_gpu(monkeypatch, installed, capability, used):
    monkeypatch.setattr(flash, "_package", lambda: object() if installed else None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert flash._runs_on(torch.device("cuda")) is used
    assert not flash._runs_on(torch.device("cpu"))


def test_cuda_flash_attn_matches_sdpa(monkeypatch):
    if not torch.cuda.is_available() or not flash._runs_on(torch.device("cuda")):
        pytest.skip("needs flash-attn and an Ampere or later GPU")
    model = small_model(CONFIG, device="cuda")
    actual = outcomes(model)
    monkeypatch.setattr(flash, "_package", lambda: None)
    assert_same_to_bf16(actual, outcomes(model))
