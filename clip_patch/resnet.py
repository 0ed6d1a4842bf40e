"""OpenAI's ResNet tower, through open_clip. It takes no edits."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from .spec import ResNetSpec
from .weights.store import WeightStore


class VisionResNet(nn.Module):
    def __init__(
        self, store: WeightStore, spec: ResNetSpec, image_size: int, embed_size: int, dtype: torch.dtype
    ) -> None:
        from open_clip.modified_resnet import ModifiedResNet

        super().__init__()
        self.dtype = dtype
        self.network = ModifiedResNet(list(spec.layers), embed_size, spec.heads, image_size, spec.width)
        for key, tensor in self.network.state_dict().items():
            if key.endswith("num_batches_tracked"):
                store.remaining.pop(f"visual.{key}", None)
            else:
                tensor.copy_(store.take(f"visual.{key}", *tensor.shape))
        self.network.requires_grad_(False).eval().attnpool.to(dtype)
        for layer in self.network.modules():  # as in OpenAI's, batch norms stay in float32
            if isinstance(layer, nn.Conv2d):
                layer.to(dtype)

    def train(self, mode: bool = True) -> VisionResNet:
        return self  # batch statistics stay frozen too

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = self.network(images.to(self.dtype))
        return features.float()
