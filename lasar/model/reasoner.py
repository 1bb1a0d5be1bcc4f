"""The latent spatial reasoner: a Transformers causal LM, whole, quantized or with LoRA adapters."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig, PreTrainedTokenizerFast

from lasar.model.attention import IMPLEMENTATION, Attention
from lasar.model.config import Quantization, ReasonerConfig
from lasar.model.pretrained import (
    import_bitsandbytes,
    read_pretrained,
    read_pretrained_config,
    read_pretrained_tokenizer,
)
from lasar.model.text import END, UNKNOWN, word_tokenizer

LORA_SCALE = 2  # alpha over the rank


class Reasoner(nn.Module):
    """The LM and its tokenizer. Weights that train are fp32, and frozen ones are `dtype` or quantized."""

    def __init__(
        self,
        config: ReasonerConfig,
        dtype: torch.dtype,
        device: torch.device,
        quantization: Quantization | None,
        trainable: bool,
    ) -> None:
        super().__init__()
        self.dtype = torch.float32 if trainable and not config.lora_rank else dtype
        self.tokenizer, self.lm = _load(config, self.dtype, device, quantization)
        self.width: int = self.lm.config.hidden_size
        self.quantization = _quantization_of(self.lm.config)
        if set(getattr(self.lm.config, "layer_types", None) or ()) - {"full_attention"}:
            raise ValueError(f"every layer of the reasoner must be full attention, got {self.lm.config.layer_types}")
        if trainable and self.quantization and not config.lora_rank:
            raise ValueError("a quantized reasoner trains only through adapters: set reasoner.lora_rank")

        for module in self.lm.modules():
            if hasattr(module, "support_avx512bf16_for_cpu"):
                # bitsandbytes would repack NF4 weights at the first eval call, which breaks saving and training.
                module.support_avx512bf16_for_cpu = False
        if config.lora_rank:
            self._add_adapters(config.lora_rank, torch.float32 if trainable else dtype)
        if self.quantization and not trainable and not self.lm.config.tie_word_embeddings:
            # Only big models have two vocabulary tables: 2.2 GB in Qwen2-7B. A step reads neither.
            self.lm.get_input_embeddings().cpu()
            self.lm.get_output_embeddings().cpu()

    def forward(self, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """Embeddings [B,L,D] at rotary `positions` [B,L] to last hidden states [B,L,D]."""
        return self.lm.base_model(
            inputs_embeds=tokens.to(self.dtype), position_ids=positions, use_cache=False, lasar_attention=attention
        ).last_hidden_state

    def embed(self, ids: Sequence[int], device: torch.device) -> Tensor:
        table = self.lm.get_input_embeddings()
        return table(torch.tensor(ids, dtype=torch.long, device=table.weight.device)).to(device)

    def logits(self, hidden: Tensor) -> Tensor:
        head = self.lm.get_output_embeddings()
        return head(hidden.to(head.weight.device)).float()

    def enable_gradient_checkpointing(self) -> None:
        # Transformers is renaming this method.
        enable = getattr(self.lm, "activation_checkpointing_enable", None) or self.lm.gradient_checkpointing_enable
        # Only the non-reentrant kind lets a later pass's gradients reach the trunk's keys inside an earlier one.
        enable({"use_reentrant": False})

    def merge_adapters(self) -> None:
        for layer in self._remove_adapters().values():
            layer.merge()

    def add_to_adapters(self, factors: Mapping[str, tuple[Tensor, Tensor]], rank: int) -> None:
        """Add up @ down to each layer's weight, as `rank` more ranks of its adapter: down [rank,in], up [out,rank]."""
        has_adapters = any(is_adapter(name) for name, _ in self.lm.named_parameters())
        if not has_adapters:
            self._add_adapters(rank, self.dtype)
        for name, (down, up) in factors.items():
            a, b = (self.lm.get_parameter(f"{name}.lora_{half}.default.weight") for half in "AB")
            kept = len(a) if has_adapters else 0
            a.data, b.data = torch.cat([a[:kept], down]), torch.cat([b[:, :kept], up / LORA_SCALE], dim=1)

    def save_base(self, folder: Path) -> None:
        """Write the tokenizer and the LM without its adapters, as an ordinary Transformers folder."""
        adapted = self._remove_adapters()
        try:
            # Transformers cannot undo its reading of quantized weights.
            self.lm.save_pretrained(folder, save_original_format=not self.quantization)
        finally:
            for name, layer in adapted.items():
                self.lm.set_submodule(name, layer)
        self.tokenizer.save_pretrained(folder)

    def _remove_adapters(self) -> dict[str, Any]:
        """Put the plain layers back, and return the adapted ones that wrapped them."""
        adapted = {name: layer for name, layer in self.lm.named_modules() if hasattr(layer, "base_layer")}
        for name, layer in adapted.items():
            self.lm.set_submodule(name, layer.base_layer)
        return adapted

    def _add_adapters(self, rank: int, dtype: torch.dtype) -> None:
        import_bitsandbytes()
        from peft import LoraConfig, inject_adapter_in_model

        inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=LORA_SCALE * rank, target_modules="all-linear"), self.lm)
        for name, parameter in self.lm.named_parameters():
            if is_adapter(name):
                parameter.data = parameter.data.to(dtype)


def is_adapter(key: str) -> bool:
    return ".lora_" in key


def _load(
    config: ReasonerConfig, dtype: torch.dtype, device: torch.device, quantization: Quantization | None
) -> tuple[PreTrainedTokenizerFast, Any]:
    options: dict[str, Any] = {"dtype": dtype, "attn_implementation": IMPLEMENTATION}
    if config.name is not None:
        stored = _quantization_of(read_pretrained_config(config.name))
        if stored and quantization not in (None, stored):
            raise ValueError(f"{config.name} is stored in {stored}, so it cannot be loaded in {quantization}")
        if stored or quantization:
            _require_bitsandbytes()
            options["device_map"] = {"": device}  # each weight is quantized on its way there
        if quantization and not stored:
            options["quantization_config"] = _bitsandbytes(quantization, dtype)
        tokenizer = read_pretrained_tokenizer(config.name)
        lm = read_pretrained(AutoModelForCausalLM, config.name, **options)
        return tokenizer, lm if stored or quantization else lm.to(device)

    assert config.architecture is not None
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=word_tokenizer(config.vocabulary), eos_token=END, unk_token=UNKNOWN
    )
    architecture = AutoConfig.for_model(**{"vocab_size": len(tokenizer), **config.architecture})
    lm = AutoModelForCausalLM.from_config(architecture, **options)
    if quantization is None:
        return tokenizer, lm.to(device)
    _require_bitsandbytes()
    options |= {"device_map": {"": device}, "quantization_config": _bitsandbytes(quantization, dtype)}
    return tokenizer, type(lm).from_pretrained(None, config=architecture, state_dict=lm.state_dict(), **options)


def _require_bitsandbytes() -> None:
    if not import_bitsandbytes():
        raise ModuleNotFoundError("a quantized model needs bitsandbytes: pip install 'lasar-kernels[quant]'")


def _bitsandbytes(quantization: Quantization, dtype: torch.dtype) -> BitsAndBytesConfig:
    if quantization not in get_args(Quantization):
        raise ValueError(f"quantization must be None, 'int8' or 'nf4', got {quantization!r}")
    if quantization == "int8":
        # Columns of activations above this stay in 16 bits. The usual 6 leaves a small model's answers unsteady.
        return BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=1.0)
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )


def _quantization_of(config: Any) -> Quantization | None:
    settings = config.to_dict().get("quantization_config")
    if settings is None:
        return None
    if settings.get("quant_method") != "bitsandbytes":
        raise ValueError(f"the reasoner is quantized with {settings.get('quant_method')}; only bitsandbytes is handled")
    return "int8" if settings["load_in_8bit"] else "nf4"
