"""A small SigLIP with seeded random weights, written as a folder in transformers' layout."""

from __future__ import annotations

import json
import math
import string
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

SPECIAL_TOKENS = {"pad_token": "</s>", "eos_token": "</s>", "unk_token": "<unk>"}


class Shape(NamedTuple):
    width: int
    layers: int
    heads: int
    hidden: int
    image_size: int
    patch: int
    context_length: int

    def config(self, vocabulary: int) -> dict[str, Any]:
        tower = {"hidden_size": self.width, "intermediate_size": self.hidden}
        tower |= {"num_hidden_layers": self.layers, "num_attention_heads": self.heads}
        text = tower | {"vocab_size": vocabulary, "max_position_embeddings": self.context_length}
        vision = tower | {"image_size": self.image_size, "patch_size": self.patch}
        return {"model_type": "siglip", "text_config": text, "vision_config": vision}

    def random_state(self, vocabulary: int) -> dict[str, Tensor]:
        generator, width = torch.Generator().manual_seed(0), self.width
        state = {"logit_scale": torch.tensor([math.log(30)]), "logit_bias": torch.tensor([-10.0])}

        def draw(key: str, *shape: int, std: float, mean: float = 0) -> None:
            state[key] = mean + std * torch.randn(shape, generator=generator)

        def linear(stem: str, outputs: int, inputs: int) -> None:
            draw(f"{stem}weight", outputs, inputs, std=inputs**-0.5)
            draw(f"{stem}bias", outputs, std=0.1)

        def norm(name: str) -> None:
            draw(f"{name}.weight", width, std=0.2, mean=1)
            draw(f"{name}.bias", width, std=0.1)

        def mlp(name: str, its_norm: str) -> None:
            norm(f"{name}.{its_norm}")
            linear(f"{name}.mlp.fc1.", self.hidden, width)
            linear(f"{name}.mlp.fc2.", width, self.hidden)

        for block in (
            f"{side}_model.encoder.layers.{index}" for side in ("text", "vision") for index in range(self.layers)
        ):
            norm(f"{block}.layer_norm1")
            for projection in ("q", "k", "v", "out"):
                linear(f"{block}.self_attn.{projection}_proj.", width, width)
            mlp(block, "layer_norm2")
        draw("text_model.embeddings.token_embedding.weight", vocabulary, width, std=0.3)
        draw("text_model.embeddings.position_embedding.weight", self.context_length, width, std=0.1)
        norm("text_model.final_layer_norm")
        linear("text_model.head.", width, width)
        draw("vision_model.embeddings.patch_embedding.weight", width, 3, self.patch, self.patch, std=0.05)
        draw("vision_model.embeddings.patch_embedding.bias", width, std=0.1)
        draw("vision_model.embeddings.position_embedding.weight", (self.image_size // self.patch) ** 2, width, std=0.3)
        norm("vision_model.post_layernorm")
        draw("vision_model.head.probe", 1, 1, width, std=1)
        linear("vision_model.head.attention.in_proj_", 3 * width, width)
        linear("vision_model.head.attention.out_proj.", width, width)
        mlp("vision_model.head", "layernorm")
        return state


TINY = Shape(width=32, layers=3, heads=2, hidden=64, image_size=32, patch=8, context_length=40)


def write_tiny_siglip(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    vocabulary = _write_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps(TINY.config(vocabulary)))
    save_file(TINY.random_state(vocabulary), folder / "model.safetensors")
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
