"""Each family of pretrained part, as a small random model in a folder laid out like the hub's."""

import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from small_model import random_frames, small_config, small_model, streamed_logits
from torch.testing import assert_close

from lasar.model import EncoderConfig, Preprocessing, ReasonerConfig, load_model, save_model
from lasar.model.encoders import Encoder
from lasar.model.vggt import VggtBackbone

VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 7}
SQUARE = {"height": 28, "width": 28}


def siglip():
    text = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.SiglipModel(transformers.SiglipConfig(text_config=text, vision_config=VIT))
    return model, lambda pixels: model.vision_model(pixels).last_hidden_state


def dinov2_with_registers():
    model = transformers.Dinov2WithRegistersModel(transformers.Dinov2WithRegistersConfig(**VIT))
    return model, lambda pixels: model(pixels).last_hidden_state[:, 5:]


def dinov2_classifier():
    model = transformers.Dinov2ForImageClassification(transformers.Dinov2Config(**VIT, use_swiglu_ffn=True))
    return model, lambda pixels: model.dinov2(pixels).last_hidden_state[:, 1:]


def dinov3():
    model = transformers.DINOv3ViTModel(transformers.DINOv3ViTConfig(**VIT, num_register_tokens=4))
    return model, lambda pixels: model(pixels).last_hidden_state[:, 5:]


def depth_anything(family=transformers.DepthAnythingForDepthEstimation):
    backbone = transformers.Dinov2Config(**VIT, out_indices=[1], reshape_hidden_states=False)
    head = {"reassemble_hidden_size": 16, "neck_hidden_sizes": [8], "reassemble_factors": [1], "fusion_hidden_size": 8}
    config = family.config_class(backbone_config=backbone, patch_size=7, **head)
    model = family(config)
    return model, lambda pixels: model.backbone(pixels).feature_maps[-1][:, 1:]


def prompt_depth_anything():
    return depth_anything(transformers.PromptDepthAnythingForDepthEstimation)


def dpt_on_dinov2():
    return depth_anything(transformers.DPTForDepthEstimation)


@pytest.mark.parametrize(
    "family",
    [siglip, dinov2_classifier, dinov2_with_registers, dinov3, depth_anything, prompt_depth_anything, dpt_on_dinov2],
)
@torch.no_grad()
def test_encoders_give_their_patch_tokens_and_checkpoints_need_no_source(family, tmp_path):
    source, patch_tokens = family()
    source.eval().save_pretrained(tmp_path / "source")
    processor = transformers.SiglipImageProcessor(size=SQUARE, image_mean=[0.4, 0.5, 0.6], image_std=[0.2, 0.3, 0.4])
    processor.save_pretrained(tmp_path / "source")
    part = EncoderConfig(str(tmp_path / "source"))
    model = small_model(small_config(semantic=part, geometric=part))

    frames = random_frames(2) // 2 + 64  # mid-range, since PIL clips between its two passes
    pixels = model.semantic.preprocess(frames)
    published = processor([Image.fromarray(frame.numpy()) for frame in frames], return_tensors="pt").pixel_values
    assert_close(pixels, published, atol=1.5 / 255 / 0.2, rtol=0)
    assert_close(model.encode(frames).semantic, patch_tokens(pixels))

    save_model(model, tmp_path / "checkpoint")
    shutil.rmtree(tmp_path / "source")
    assert_close(streamed_logits(load_model(tmp_path / "checkpoint"), 2), streamed_logits(model, 2))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_compressed_encoders_stay_close_and_survive_an_export(dtype, tmp_path):
    architecture = VIT | {"model_type": "dinov2", "initializer_range": 0.3}
    part = EncoderConfig(architecture=architecture, preprocessing=Preprocessing((28, 28)))
    model, frames = small_model(small_config(semantic=part, dtype=dtype)), random_frames(2)
    save_model(model, tmp_path / "whole")
    quantized = load_model(tmp_path / "whole", quantization="nf4")
    exact, close = model.encode(frames).semantic.float(), quantized.encode(frames).semantic
    assert 0 < (close - exact).norm() / exact.norm() < 0.03

    save_model(quantized, tmp_path / "exported")
    assert torch.equal(load_model(tmp_path / "exported").encode(frames).semantic, close)


def test_a_missing_weight_is_an_error(tmp_path):
    dinov2_with_registers()[0].save_pretrained(tmp_path)
    weights = {key: value.clone() for key, value in load_file(tmp_path / "model.safetensors").items()}
    del weights["layernorm.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"lacks weights, starting with layernorm\.weight"):
        Encoder(EncoderConfig(str(tmp_path)), (4, 4), torch.float32)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Bit", {"size": {"shortest_edge": 28}, "crop_size": SQUARE}),
        ("Bit", {"size": {"shortest_edge": 28}, "do_center_crop": False, "resample": 2}),
        ("DINOv3ViT", {"size": SQUARE}),
        ("DPT", {"size": SQUARE, "keep_aspect_ratio": True, "ensure_multiple_of": 14}),
        ("DPT", {"size": SQUARE, "do_rescale": False, "image_mean": [124, 116, 104], "image_std": [58, 57, 57]}),
        ("Siglip", {"size": SQUARE, "do_normalize": False}),
    ],
)
def test_preprocessing_is_the_models_own(kind, settings, tmp_path):
    dinov2_with_registers()[0].save_pretrained(tmp_path)
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    processor.save_pretrained(tmp_path)
    encoder = Encoder(EncoderConfig(str(tmp_path)), (4, 4), torch.float32)
    frame = torch.randint(64, 192, (45, 45, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    published = processor(Image.fromarray(frame.numpy()), return_tensors="pt").pixel_values
    assert_close(encoder.preprocess(frame[None]), published, atol=float(1.5 / encoder.std.min()), rtol=0)


def test_a_centre_cropping_encoder_gets_the_whole_frame_at_its_crop_size(tmp_path):
    dinov2_with_registers()[0].save_pretrained(tmp_path)
    transformers.BitImageProcessor(size={"shortest_edge": 32}, crop_size=SQUARE).save_pretrained(tmp_path)
    assert Encoder(EncoderConfig(str(tmp_path)), (4, 4), torch.float32).preprocessing.size == (28, 28)


def test_an_encoder_of_another_kind_is_refused(tmp_path):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    transformers.ResNetModel(config).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="is a resnet, and an encoder must be a vision transformer"):
        Encoder(EncoderConfig(str(tmp_path)), (4, 4), torch.float32)


def test_weights_load_into_an_encoder_that_is_already_compressed():
    part = EncoderConfig(architecture=VIT | {"model_type": "dinov2"}, preprocessing=Preprocessing((28, 28)))
    source, target = (Encoder(part, (4, 4), torch.bfloat16) for _ in range(2))
    target.compress()
    target.load_state_dict(source.state_dict())
    source.compress()
    assert torch.equal(target(random_frames(1)), source(random_frames(1)))


@pytest.mark.parametrize(("patch_embed", "width"), [("conv", 32), ("dinov2_vits14_reg", 384)])
@torch.no_grad()
def test_vggt_matches_its_own_forward_on_each_frame_alone(patch_embed, width, tmp_path):
    vggt = pytest.importorskip("vggt.models.aggregator")
    architecture = {"img_size": 42, "embed_dim": width, "depth": 2, "num_heads": 2, "patch_embed": patch_embed}
    original = vggt.Aggregator(**architecture, init_values=1.0).eval()
    original.camera_token.normal_()
    original.register_token.normal_()
    weights = {f"aggregator.{key}": value for key, value in original.state_dict().items()}
    save_file(weights | {"depth_head.weight": torch.zeros(1)}, tmp_path / "model.safetensors")

    pixels = torch.rand(2, 3, 28, 42)
    features = VggtBackbone.from_pretrained(str(tmp_path), architecture).eval()(pixels)
    for frame, actual in zip(pixels, features, strict=True):
        layers, first_patch = original(frame[None, None])
        assert_close(actual.flatten(1).T, layers[-1][0, 0, first_patch:], atol=1e-4, rtol=1e-4)


def test_vggt_survives_a_quantized_export_and_other_weights_are_refused(tmp_path):
    pytest.importorskip("vggt.models.aggregator")
    architecture = {"img_size": 56, "embed_dim": 32, "depth": 1, "num_heads": 2, "patch_embed": "conv"}
    part = EncoderConfig(kind="vggt", architecture=architecture, preprocessing=Preprocessing((56, 56)))
    model, frames = small_model(small_config(geometric=part, dtype="bfloat16")), random_frames(2)
    save_model(model, tmp_path / "whole")
    save_model(load_model(tmp_path / "whole", quantization="nf4"), tmp_path / "exported")
    exported = load_model(tmp_path / "exported")
    assert_close(exported.encode(frames).geometric, model.encode(frames).geometric, atol=0.03, rtol=0.02)
    with pytest.raises(ValueError, match="does not hold VGGT's weights"):
        VggtBackbone.from_pretrained(str(tmp_path / "whole" / "reasoner"), architecture)


def test_a_reasoner_with_other_attention_is_refused():
    windowed = small_config(reasoner={"use_sliding_window": True, "max_window_layers": 1})
    with pytest.raises(ValueError, match="full attention"):
        small_model(windowed)
    with pytest.raises(ValueError, match="sliding_window"):
        streamed_logits(small_model(small_config(reasoner={"model_type": "mistral"})))
    with pytest.raises(ValueError, match="either a name or an architecture"):
        replace(windowed.reasoner, name="Qwen/Qwen2-7B")


@pytest.mark.parametrize("part", ["reasoner", "semantic", "geometric"])
def test_a_part_that_cannot_be_fetched_is_named(part, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    wanted = (ReasonerConfig if part == "reasoner" else EncoderConfig)("nobody/nothing")
    with pytest.raises(OSError, match=f"cannot load the {part}.*nobody/nothing"):
        small_model(replace(small_config(), **{part: wanted}))


def test_a_reasoner_without_a_tokenizer_is_named_before_its_weights_are_wanted(tmp_path):
    small_model().reasoner.lm.config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"{tmp_path.name} has no tokenizer.json"):
        small_model(replace(small_config(), reasoner=ReasonerConfig(str(tmp_path))))
