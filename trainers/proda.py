"""ProDA (Lu et al., 2022): many text prompts, whose class features are treated as one Gaussian.

There is no official code to compare with; docs/methods.md says what had to be decided.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from yacs.config import CfgNode

from clip_patch.errors import InputError
from clip_patch.backbone import Backbone
from m3pl.methods import Classes, Method, Step, Wording, prompts, register

POSITION_CYCLE = ("end", "middle", "end", "front")  # half at the end, a quarter each elsewhere


def upper_bound(logits: Tensor, labels: Tensor) -> Tensor:
    """The bound on the expected cross-entropy, from each prompt's logits (B, K, C).

    zᵀ(Σcc + Σyy - Σcy - Σyc)z is the variance over prompts of logit c less logit y, so no
    covariance matrix has to be formed.
    """
    margins = logits - logits.take_along_dim(labels[:, None, None], dim=2)
    return F.cross_entropy(margins.mean(1) + margins.var(1, correction=0) / 2, labels)


@register
class ProDA(Method):
    defaults = {"N_PROMPTS": 32, "N_CTX": 16, "PROMPT_BATCH": 4, "LAMBDA": 0.1}
    default_recipe = "vit_b16"

    def __init__(self, clip: Backbone, settings: CfgNode, class_count: int) -> None:
        super().__init__(clip, settings, class_count)
        self.require(N_PROMPTS=2, N_CTX=1, PROMPT_BATCH=2, LAMBDA=0)
        if settings.PROMPT_BATCH > settings.N_PROMPTS:
            raise InputError("TRAINER.PRODA.PROMPT_BATCH must be at most TRAINER.PRODA.N_PROMPTS.")
        self.context = nn.Parameter(prompts.random_prompts(settings.N_PROMPTS, settings.N_CTX, clip.text.tower.width))

    def text_prompts(self) -> Tensor:
        return self.context[:, None]

    def text_features(self, classes: Classes) -> Tensor:
        """Prediction uses the distribution's mean, which is not normalised again."""
        return self._sample(classes, range(len(self.context))).mean(0, keepdim=True)

    def train_step(self, step: Step) -> None:
        chosen = torch.randperm(len(self.context), generator=step.generator)[: self.settings.PROMPT_BATCH].tolist()
        text = step.hold(lambda classes: self._sample(classes, chosen))
        for part in step.parts():
            images = self.image_features(part.images).expand(-1, len(text), -1)
            part.backward(
                upper_bound=upper_bound(self.logits(images, text), part.labels),
                orthogonality=self.settings.LAMBDA * self._overlap(),
            )

    def _sample(self, classes: Classes, chosen: Sequence[int]) -> Tensor:
        """Features (K, C, E) under the chosen prompts, ordered by where they put the class name."""
        by_position: dict[str, list[Tensor]] = {}
        for index in chosen:
            by_position.setdefault(POSITION_CYCLE[index % len(POSITION_CYCLE)], []).append(self.context[index])
        length = self.settings.N_CTX
        return torch.cat([
            self.encode_classes(classes, torch.stack(contexts)[:, None], Wording(length, position=position))
            for position, contexts in by_position.items()
        ])  # fmt: skip

    def _overlap(self) -> Tensor:
        """Semantic orthogonality: Σ_{i<j} |cos| / (K(K-1)), over all prompts without a class name."""
        bare = self.encode_classes(Classes(("",)), self.text_prompts(), Wording(self.settings.N_CTX))[:, 0]
        return (bare @ bare.T).abs().triu(1).sum() / (len(bare) * (len(bare) - 1))
