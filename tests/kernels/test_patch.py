"""`patch`, against the libraries' own modules."""

import copy
import pickle

import pytest
import torch
from kernel_accuracy import assert_near, each, relative_error, upstream

import lasar_kernels as lk

transformers = pytest.importorskip("transformers")
timm = pytest.importorskip("timm")

TOWER = {"hidden_size": 24, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 3, "patch_size": 4}


def randomized(model):
    """Fresh models have zero biases, which would hide a lost one."""
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model


def siglip():
    return randomized(transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**TOWER, image_size=12)))


def latent_pool(**options):
    return randomized(timm.layers.AttentionPoolLatent(24, num_heads=3, **options))


def pooled(output):
    return getattr(output, "pooler_output", output)


def assert_same_when_patched(original, device, *args, skipped="attention", **kwargs):
    """Outputs, gradients and keys agree, and the projection of every token, `skipped`, is no longer called."""
    original.to(device)
    patched = copy.deepcopy(original)
    (name,) = lk.patch(patched)
    assert list(patched.state_dict()) == list(original.state_dict())
    args, kwargs = torch.utils._pytree.tree_map(lambda tensor: tensor.to(device), (args, kwargs))
    results, called = [], set()
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda module, _: called.add(module)):
        for model in (patched, original):
            output = pooled(model(*args, **kwargs))
            grads = torch.autograd.grad(output, list(model.parameters()), upstream(output, 0))
            results.append([output, *grads])
    assert getattr(original.get_submodule(name), skipped) in called
    assert getattr(patched.get_submodule(name), skipped) not in called
    for actual, expected in zip(*results, strict=True):
        assert relative_error(actual, expected, floor=1.0) < 1e-4  # Both sides round, and key biases get only noise.


@pytest.fixture(autouse=True)
def _exact_convolutions():
    with torch.backends.cudnn.flags(enabled=False):
        yield


def test_siglip(device):
    assert_same_when_patched(siglip(), device, torch.randn(2, 3, 12, 12))


def test_siglip2_with_padding(device):
    model = randomized(transformers.Siglip2VisionModel(transformers.Siglip2VisionConfig(**TOWER, num_patches=9)))
    inputs = {
        "pixel_values": torch.randn(2, 9, 48),
        "pixel_attention_mask": (torch.arange(9) < torch.tensor([[9], [4]])).int(),
        "spatial_shapes": torch.tensor([[3, 3], [2, 2]]),
    }
    assert_same_when_patched(model, device, **inputs)


@each(
    "options",
    {
        "default": {},
        "no_bias": {"qkv_bias": False, "out_features": 10},
        "positions": {"pos_embed": "abs", "feat_size": 7, "norm_layer": torch.nn.LayerNorm},
        "averaged_latents": {"latent_len": 2, "pool_type": "avg"},
        "all_latents": {"latent_len": 2, "pool_type": ""},
    },
)
def test_timm_options(device, options):
    assert_same_when_patched(latent_pool(**options), device, torch.randn(2, 7, 24), skipped="kv")


def test_timm_vision_transformer(device):
    sizes = {"img_size": 12, "patch_size": 4, "embed_dim": 24, "depth": 1, "num_heads": 3}
    model = randomized(timm.create_model("vit_base_patch16_siglip_224", **sizes))
    assert_same_when_patched(model, device, torch.randn(2, 3, 12, 12), skipped="kv")


def test_timm_masks():
    model, tokens = latent_pool(latent_len=2, pool_type=""), torch.randn(2, 7, 24)
    bias = torch.randn(2, 1, 1, 7)
    bias[0, ..., 4:] = torch.finfo().min
    assert_same_when_patched(model, "cpu", tokens, bias, skipped="kv")
    expected = model(tokens, bias > -9)
    lk.patch(model)
    assert_near(model(tokens, bias > -9), expected)


@pytest.mark.parametrize("mode", ["weights", "autocast"])
def test_bfloat16_is_as_accurate_as_the_original(device, mode):
    head, tokens = siglip().head.to(device), torch.randn(64, 9, 24, device=device)
    expected = head(tokens)
    if mode == "weights":
        head, tokens = head.bfloat16(), tokens.bfloat16()
    with torch.autocast(device, torch.bfloat16, enabled=mode == "autocast"):
        original = head(tokens)
        lk.patch(head)
        patched = head(tokens)
    assert patched.dtype == original.dtype
    assert relative_error(patched, expected) < 2 * relative_error(original, expected)


def test_a_norm_on_keys_is_left_alone_and_reported():
    model = torch.nn.ModuleDict({"plain": latent_pool(), "normed": latent_pool(qk_norm=True)})
    assert lk.patch(model) == ["plain"]
    with pytest.warns(UserWarning, match="nothing to patch.*normed"):
        assert lk.patch(model) == []
    assert type(model.normed) is timm.layers.AttentionPoolLatent


def test_a_model_without_a_head_is_reported():
    with pytest.warns(UserWarning, match="nothing to patch in this Linear"):
        assert lk.patch(torch.nn.Linear(2, 2)) == []


def test_an_adapter_or_hook_added_later_still_takes_effect():
    original, tokens = latent_pool(), torch.randn(2, 7, 24)
    for alter in (
        lambda model: model.kv.register_forward_hook(lambda module, inputs, output: output.tanh()),
        lambda model: setattr(model, "kv", torch.nn.Sequential(model.kv, torch.nn.Tanh())),
    ):
        plain, patched = copy.deepcopy(original), copy.deepcopy(original)
        lk.patch(patched)
        alter(plain), alter(patched)
        assert_near(patched(tokens), plain(tokens))


def test_a_patched_model_pickles_compiles_and_saves(tmp_path):
    model, images = siglip().eval(), torch.randn(2, 3, 12, 12)
    expected = pooled(model(images))
    lk.patch(model)
    model.save_pretrained(tmp_path)
    for restored in (
        pickle.loads(pickle.dumps(model)),
        torch.compile(model, fullgraph=True, backend="aot_eager"),
        type(model).from_pretrained(tmp_path),
    ):
        assert_near(pooled(restored(images)), expected)


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["google/siglip-base-patch16-224", "google/siglip2-base-patch16-224"])
def test_pretrained_towers_on_a_photograph(name):
    photograph = torch.from_numpy(pytest.importorskip("skimage.data").astronaut()[:448:2, :448:2].copy())
    pixels = photograph.permute(2, 0, 1)[None] / 127.5 - 1
    model = transformers.SiglipVisionModel.from_pretrained(name)
    with torch.no_grad():
        output = model(pixels)
    assert_same_when_patched(model.head, "cpu", output.last_hidden_state)
    assert lk.patch(model) == ["head"]
    with torch.no_grad():
        assert_near(model(pixels).pooler_output, output.pooler_output)
