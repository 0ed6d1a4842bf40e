"""CLIP-LoRA (Zanella and Ben Ayed, 2024): low-rank changes to the attention's projections in both towers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from yacs.config import CfgNode

from clip_patch.backbone import Backbone
from clip_patch.errors import InputError
from clip_patch.tower import Tower
from m3pl.methods import Edit, Method, Role, Site, optim, register, setting

SITES = {"q": Site.Q, "k": Site.K, "v": Site.V, "o": Site.OUT}
# In twelfths of a tower.
POSITIONS = {
    "all": (0, 12), "bottom": (0, 4), "mid": (4, 8), "up": (8, 12), "half-bottom": (0, 6), "half-up": (6, 12),
    "top3": (9, 12),
}  # fmt: skip
LEAST_RATE = 1e-6


class ByShots(Method):
    """It takes N_ITERS steps for each shot, on a cosine, and keeps an epoch's incomplete batch."""

    def planned_steps(self, labels: Tensor, batch: int) -> int:
        return int(self.settings.N_ITERS * min(int(labels.bincount().max()), self.settings.MOST_SHOTS))

    def batches(self, labels: Tensor, order: Tensor, size: int, generator: torch.Generator) -> Sequence[Tensor]:
        return torch.split(order, size)

    def rate(self, cfg: CfgNode, step: int, steps_per_epoch: int) -> float:
        return optim.step_cosine(cfg.OPTIM.LR, step, self.step_count, LEAST_RATE)


class Change(nn.Module):
    def __init__(self, width: int, settings: CLIPLoRA.Settings) -> None:
        super().__init__()
        self.dropout, self.scale = nn.Dropout(settings.DROPOUT_RATE), settings.ALPHA / settings.R**0.5  # not over r
        self.A = nn.Parameter(torch.empty(settings.R, width).uniform_(-(width**-0.5), width**-0.5))
        self.B = nn.Parameter(torch.zeros(width, settings.R))

    def forward(self, inputs: Tensor) -> Tensor:
        change: Tensor = self.dropout(inputs) @ self.A.T @ (self.scale * self.B.T)
        return change


@register
class CLIPLoRA(ByShots):
    class Settings(Method.Settings):
        R: int = setting(2, least=1, role=Role.SIZE)
        ALPHA: float = setting(1.0, least=0)
        PARAMS: tuple[str, ...] = setting(("q", "k", "v"), role=Role.SIZE)
        ENCODER: str = setting("both", choices=("both", "text", "vision"), role=Role.SIZE)
        POSITION: str = setting("all", choices=tuple(POSITIONS), role=Role.SIZE)
        DROPOUT_RATE: float = setting(0.25, least=0, most=1)
        N_ITERS: int = setting(500, least=1)
        MOST_SHOTS: int = setting(16, least=1)

    purpose = "high accuracy on the classes that it trains on, after many steps"
    default_recipe, replayable = "vit_b16", True

    def __init__(self, clip: Backbone, settings: Settings, class_count: int) -> None:
        super().__init__(clip, settings, class_count)
        if not settings.PARAMS or set(settings.PARAMS) - SITES.keys():
            raise InputError(f"TRAINER.CLIPLORA.PARAMS is {list(settings.PARAMS)}. List some of [q,k,v,o].")
        self.text = self._changes(clip.text) if settings.ENCODER != "vision" else nn.ModuleDict()
        self.vision = self._changes(clip.vit) if settings.ENCODER != "text" else nn.ModuleDict()

    @classmethod
    def prompts_vision(cls, settings: Mapping[str, Any]) -> bool:
        return bool(settings["ENCODER"] != "text")

    def text_edits(self) -> dict[int, Edit]:
        return _edits(self.text)

    def vision_edits(self) -> dict[int, Edit]:
        return _edits(self.vision)

    def _changes(self, tower: Tower) -> nn.ModuleDict:
        (first, stop), layers, width = POSITIONS[self.settings.POSITION], tower.tower.layers, tower.tower.width
        return nn.ModuleDict({
            str(block): nn.ModuleDict({name: Change(width, self.settings) for name in self.settings.PARAMS})
            for block in range(first * layers // 12, -(-stop * layers // 12))
        })  # fmt: skip


def _edits(changes: nn.ModuleDict) -> dict[int, Edit]:
    return {
        int(block): Edit(deltas={SITES[name]: change for name, change in own.named_children()})
        for block, own in changes.items()
    }
