"""A small SigLIP with seeded random weights, written as a folder in transformers' layout."""

from __future__ import annotations

import json
import math
import string
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

WIDTH, LAYERS, HEADS, IMAGE_SIZE, PATCH_SIZE, CONTEXT_LENGTH = 32, 3, 2, 32, 8, 40
SPECIAL_TOKENS = {"pad_token": "</s>", "eos_token": "</s>", "unk_token": "<unk>"}


def write_tiny_siglip(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    tower = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_hidden_layers": LAYERS}
    tower["num_attention_heads"] = HEADS
    text = tower | {"vocab_size": _write_tokenizer(folder), "max_position_embeddings": CONTEXT_LENGTH}
    vision = tower | {"image_size": IMAGE_SIZE, "patch_size": PATCH_SIZE}
    (folder / "config.json").write_text(
        json.dumps({"model_type": "siglip", "text_config": text, "vision_config": vision})
    )
    save_file(_state(text["vocab_size"]), folder / "model.safetensors")
    return folder


def _write_tokenizer(folder: Path) -> int:
    """Letters, digits, and the words of OpenAI's templates. Returns their number."""
    from open_clip import OPENAI_IMAGENET_TEMPLATES
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    words = sorted({word.strip(string.punctuation) for fill in OPENAI_IMAGENET_TEMPLATES for word in fill("a").split()})
    pieces = ["<pad>", "</s>", "<unk>", *f"▁{string.ascii_lowercase}{string.digits}", *(f"▁{word}" for word in words)]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=2))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "SiglipTokenizer", **SPECIAL_TOKENS}))
    return len(pieces)


def _state(vocabulary: int) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)
    state = {"logit_scale": torch.tensor([math.log(30)]), "logit_bias": torch.tensor([-10.0])}

    def draw(key: str, *shape: int, std: float, mean: float = 0) -> None:
        state[key] = mean + std * torch.randn(shape, generator=generator)

    def linear(stem: str, outputs: int, inputs: int) -> None:
        draw(f"{stem}weight", outputs, inputs, std=inputs**-0.5)
        draw(f"{stem}bias", outputs, std=0.1)

    def norm(name: str) -> None:
        draw(f"{name}.weight", WIDTH, std=0.2, mean=1)
        draw(f"{name}.bias", WIDTH, std=0.1)

    def mlp(name: str, its_norm: str) -> None:
        norm(f"{name}.{its_norm}")
        linear(f"{name}.mlp.fc1.", 2 * WIDTH, WIDTH)
        linear(f"{name}.mlp.fc2.", WIDTH, 2 * WIDTH)

    for block in (f"{side}_model.encoder.layers.{index}" for side in ("text", "vision") for index in range(LAYERS)):
        norm(f"{block}.layer_norm1")
        for projection in ("q", "k", "v", "out"):
            linear(f"{block}.self_attn.{projection}_proj.", WIDTH, WIDTH)
        mlp(block, "layer_norm2")
    draw("text_model.embeddings.token_embedding.weight", vocabulary, WIDTH, std=0.3)
    draw("text_model.embeddings.position_embedding.weight", CONTEXT_LENGTH, WIDTH, std=0.1)
    norm("text_model.final_layer_norm")
    linear("text_model.head.", WIDTH, WIDTH)
    draw("vision_model.embeddings.patch_embedding.weight", WIDTH, 3, PATCH_SIZE, PATCH_SIZE, std=0.05)
    draw("vision_model.embeddings.patch_embedding.bias", WIDTH, std=0.1)
    draw("vision_model.embeddings.position_embedding.weight", (IMAGE_SIZE // PATCH_SIZE) ** 2, WIDTH, std=0.3)
    norm("vision_model.post_layernorm")
    draw("vision_model.head.probe", 1, 1, WIDTH, std=1)
    linear("vision_model.head.attention.in_proj_", 3 * WIDTH, WIDTH)
    linear("vision_model.head.attention.out_proj.", WIDTH, WIDTH)
    mlp("vision_model.head", "layernorm")
    return state
