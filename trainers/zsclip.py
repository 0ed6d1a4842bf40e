"""Zero-shot CLIP (Radford et al., 2021), with one fixed prompt or an ensemble of them."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from m3pl.methods import Classes, Method, Recipes, register


@register
class ZeroshotCLIP(Method):
    default_recipe = "vit_b16"
    iterative = learns = False
    recipes = Recipes(folder="CoOp")  # the lineage evaluates zero-shot with CoOp's input settings


@register
class ZeroshotCLIP2(ZeroshotCLIP):
    def text_features(self, classes: Classes) -> Tensor:
        from open_clip import SIMPLE_IMAGENET_TEMPLATES

        templates = [fill("{}") for fill in SIMPLE_IMAGENET_TEMPLATES]
        if classes.ensemble_template:
            templates.append(classes.template)
        each = torch.stack([self.frozen_text_features(template, classes.names) for template in templates])
        return F.normalize(each.mean(0, keepdim=True), dim=-1)
