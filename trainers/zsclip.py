"""Zero-shot CLIP (Radford et al., 2021), with one fixed prompt or an ensemble of them."""

from __future__ import annotations

from torch import Tensor

from m3pl.methods import Candidate, Classes, Method, Recipes, register


@register
class ZeroshotCLIP(Method):
    purpose = "the class names alone"
    candidate = Candidate(0, several_labels=True)
    default_recipe = "vit_b16"
    iterative = learns = False
    recipes = Recipes(folder="CoOp")  # the lineage evaluates zero-shot with CoOp's input settings


@register
class ZeroshotCLIP2(ZeroshotCLIP):
    purpose = "the names, in several prompts"

    def text_features(self, classes: Classes) -> Tensor:
        from open_clip import SIMPLE_IMAGENET_TEMPLATES

        templates = [fill("{}") for fill in SIMPLE_IMAGENET_TEMPLATES]
        if classes.ensemble_template:
            templates.append(classes.template)
        return self.text_cache.averaged_features(templates, classes.names)[None]
