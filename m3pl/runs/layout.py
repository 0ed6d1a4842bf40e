"""The lineage's output folders: where a run goes, and what its folder says of it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

# In order of precedence for reading. A variant is a further level that only CoOp's scripts have.
FOLDERS = {
    "train_base": "base2new/train_base/{dataset}/shots_{shots}/{trainer}/{recipe}/seed{seed}",
    "test_base": "base2new/test_base/{dataset}/shots_{shots}/{trainer}/{recipe}/seed{seed}",
    "test_new": "base2new/test_new/{dataset}/shots_{shots}/{trainer}/{recipe}/seed{seed}",
    "groups": "group_robustness/{dataset}/{trainer}/{recipe}/seed{seed}",
    "transfer": "evaluation/{trainer}/{recipe}_{shots}shots/{variant}{dataset}/seed{seed}",
    "train": "{dataset}/{trainer}/{recipe}_{shots}shots/{variant}seed{seed}",
    "test": "few_shot/{dataset}/{trainer}/{recipe}_{shots}shots/{variant}seed{seed}",
    "zeroshot": "{trainer}/{recipe}/{dataset}",
}
_FIELD_PATTERNS = {"shots": r"\d+", "seed": r"\d+", "variant": r"(?:[^/]+/)?"}


@dataclass(frozen=True)
class RunLocation:
    """What a run's folder says of it."""

    stage: str  # a key of FOLDERS
    dataset: str
    trainer: str
    recipe: str
    shots: int = 0
    seed: int | None = None
    variant: str = ""

    def folder(self, output: Path) -> Path:
        return output / FOLDERS[self.stage].format(**vars(self) | {"variant": self.variant and f"{self.variant}/"})

    @classmethod
    def of(cls, folder: Path) -> RunLocation:
        """Any other folder reads as the last layout, so the caller must check that one's names."""
        for stage, template in FOLDERS.items():
            pattern = re.sub(
                r"\{(\w+)\}", lambda name: f"(?P<{name[1]}>{_FIELD_PATTERNS.get(name[1], '[^/]+')})", template
            )
            if match := re.search(f"(?:^|/){pattern}$", folder.absolute().as_posix()):
                found = match.groupdict()
                seed = int(found["seed"]) if "seed" in found else None
                shots, variant = int(found.get("shots", 0)), found.get("variant", "").rstrip("/")
                return cls(stage, found["dataset"], found["trainer"], found["recipe"], shots, seed, variant)
        return cls("zeroshot", "", "", "")
