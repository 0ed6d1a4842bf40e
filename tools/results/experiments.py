"""Which base-to-new runs belong under results/, and the commands that make them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
RESULTS = REPOSITORY / "results"
NEW, ALL = "new", "all"  # the subfolders of a training run that hold its tests on those classes
PAPERS_BACKBONE, SMALL_BACKBONE, SIGLIP = "ViT-B/16", "ViT-B/32", "siglip"
EXACT, EXACT_IN_BFLOAT16 = "m3pl", "m3pl-bfloat16"  # the folders of exact M³PL


@dataclass(frozen=True)
class Experiment:
    method: str  # the name of its folder
    title: str
    train_script: str  # below scripts/
    test_script: str = ""  # empty for a method that cannot predict new classes
    settings: tuple[str, ...] = ()  # KEY VALUE pairs on top of the published recipe
    seeds: tuple[int, ...] = (1, 2, 3)
    published_as: str = ""  # its name in m3pl/reports/published.csv, if the M³PL paper has this very experiment
    backbone: str = PAPERS_BACKBONE
    dataset: str = "eurosat"
    base_test_shots: int = 100
    new_test_shots: int = 200
    needs_cpu_bfloat16: bool = False  # any other CPU would compute in float32
    open_world: bool = True  # whether it is also tested with all class names at once

    def folder(self, seed: int) -> Path:
        """Return the run's folder, relative to results/."""
        return Path(self.backbone.lower().replace("/", "-"), self.dataset, self.method, f"seed{seed}")

    def train_command(self, seed: int, folder: Path) -> list[str]:
        return self._command(self.train_script, seed, ["--output-dir", str(folder)], self.base_test_shots)

    @property
    def later_tests(self) -> tuple[str, ...]:
        """Return the classes that it is tested on after training, which ends with a test on the base classes."""
        if not self.test_script:
            return ()
        return (NEW, ALL) if self.open_world else (NEW,)

    def test_command(self, seed: int, folder: Path, classes: str) -> list[str]:
        flags = ["--model-dir", str(folder), "--output-dir", str(folder / classes)]
        test_shots = self.new_test_shots if classes == NEW else self.base_test_shots
        return self._command(self.test_script, seed, [*flags, "DATASET.SUBSAMPLE_CLASSES", classes], test_shots)

    def _command(self, script: str, seed: int, flags: list[str], test_shots: int) -> list[str]:
        start = ["bash", str(REPOSITORY / "scripts" / script), self.dataset, str(seed), "--backbone", self.backbone]
        return [*start, *flags, "DATASET.TEST_SHOTS", str(test_shots), "TEST.SAVE_LOGITS", "True", *self.settings]


def _scripts(folder: str, suffix: str = "") -> tuple[str, str]:
    return f"{folder}/base2new_train{suffix}.sh", f"{folder}/base2new_test{suffix}.sh"


EXPERIMENTS: tuple[Experiment, ...] = (
    Experiment("zero-shot", "Zero-shot", *_scripts("zsclip"), seeds=(1,), published_as="ZeroshotCLIP"),
    Experiment("linear-probe", "Linear probe", "linear-probe/base2new_train.sh"),
    Experiment("m3pl-lite", "M³PL-Lite", *_scripts("m3pl_lite")),
    Experiment(EXACT, "M³PL", *_scripts("m3pl"), published_as="M3PL"),
    Experiment(
        EXACT_IN_BFLOAT16,
        "M³PL in bfloat16",
        *_scripts("m3pl"),
        settings=("DEVICE", "cpu"),
        seeds=(1,),
        needs_cpu_bfloat16=True,
        open_world=False,
    ),
    Experiment("maple", "MaPLe", *_scripts("maple", "_maple"), published_as="MaPLe"),
    Experiment("promptsrc", "PromptSRC", *_scripts("promptsrc"), published_as="PromptSRC"),
    Experiment("maple-craft", "MaPLe + CRAFT", *_scripts("craft")),
    Experiment(
        "maple-craft-schedule",
        "MaPLe on CRAFT's schedule",
        *_scripts("maple", "_maple"),
        settings=("OPTIM.MAX_EPOCH", "20", "OPTIM.LR", "0.0025"),
    ),
    Experiment(
        "m3pl-sampled-pair",
        "M³PL with one sampled pair",
        *_scripts("m3pl"),
        settings=("TRAINER.M3PL.PAIRS_PER_IMAGE", "1"),
        open_world=False,
    ),
    Experiment("mmrl", "MMRL", *_scripts("mmrl")),
    Experiment("zero-shot", "Zero-shot", *_scripts("zsclip"), seeds=(1,), backbone=SMALL_BACKBONE),
    Experiment("maple", "MaPLe", *_scripts("maple", "_maple"), backbone=SMALL_BACKBONE),
    Experiment("tcp", "TCP", *_scripts("tcp"), backbone=SMALL_BACKBONE),
    Experiment(
        "coprompt",
        "CoPrompt",
        *_scripts("coprompt"),
        settings=("DATASET.DESCRIPTIONS", "CoPrompt/gpt_file/eurosat_prompt.json"),  # in a clone of its authors' code
        backbone=SMALL_BACKBONE,
    ),
)
# These separate CRAFT's terms from its longer schedule on a second model.
EXPERIMENTS += tuple(
    replace(experiment, backbone=SIGLIP, published_as="", open_world=False)
    for experiment in EXPERIMENTS
    if experiment.backbone == PAPERS_BACKBONE
    and experiment.method in ("zero-shot", "maple", "maple-craft", "maple-craft-schedule")
)
# These find which part of CRAFT costs accuracy, on the model where it costs most.
EXPERIMENTS += tuple(
    Experiment(method, title, *_scripts("craft"), settings=settings, backbone=SIGLIP, open_world=False)
    for method, title, settings in (
        ("maple-craft-static", "MaPLe + CRAFT's static term", ("TRAINER.CRAFT.STOCHASTIC_WEIGHT", "0.0")),
        ("maple-craft-stochastic", "MaPLe + CRAFT's stochastic term", ("TRAINER.CRAFT.STATIC_WEIGHT", "0.0")),
        ("maple-craft-released", "MaPLe + CRAFT's terms as released", ("TRAINER.CRAFT.FOLLOW", "code")),
    )
)
