"""Zero-shot CLIP and two trained methods side by side, on the pocket model. configs/demo.yaml names them."""

from __future__ import annotations

import io
import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import IO

from tabulate import tabulate
from tqdm import tqdm

from clip_patch.weights.sources import POCKET
from m3pl import CONFIGS
from m3pl.classifier import load
from m3pl.config.parsing import load_yaml
from m3pl.console import say
from m3pl.data.dataset import Splits
from m3pl.data.images import read_image
from m3pl.experiments.layout import RESULTS_FILE
from m3pl.experiments.protocols import Study
from m3pl.experiments.statistics import harmonic_mean
from m3pl.registry import dataset_by_config
from m3pl.storage import read_json, write_json

PICTURE_ROWS = 3
SHOWN_EVERY_EPOCHS = 5


class _SomeEpochs(io.StringIO):
    """Passes on a few of a run's progress lines, shortened. Its log.txt keeps everything."""

    def __init__(self, terminal: IO[str]) -> None:
        super().__init__()
        self.terminal, self.epochs = terminal, 0

    def write(self, text: str) -> int:
        if text.startswith("epoch ["):
            words = text.split()
            if self.epochs % SHOWN_EVERY_EPOCHS == 0:
                with tqdm.external_write_mode(sys.stderr):
                    print(
                        f"  epoch {words[1]:8} loss {words[words.index('loss') + 2].strip('()')}",
                        file=self.terminal,
                        flush=True,
                    )
            self.epochs += 1
        return len(text)


def run_demo(output: Path) -> None:
    plan = load_yaml(CONFIGS / "demo.yaml")
    dataset, summary, models = plan["dataset"], {}, {}
    say(f"Tuning the pocket CLIP on 16 images of each base class of {dataset}; the new classes stay unseen.")
    for chain in Study("base2new", POCKET, plan["trainers"], [plan["seed"]], output, datasets=[dataset]).chains():
        trainer = chain[0].place.trainer
        say(trainer)
        with redirect_stdout(_SomeEpochs(sys.stdout)):
            ran = chain[0].execute()
            chain[1].execute(again=ran)
        base, new = (read_json(run.folder / RESULTS_FILE, "results file")["accuracy"] for run in chain)
        summary[trainer] = {"base": base, "new": new, "hm": harmonic_mean(base, new)}
        models[trainer] = chain[0].folder
    write_json(output / "summary.json", summary)
    data = dataset_by_config(dataset)("").read()
    first, last = plan["trainers"][0], plan["trainers"][-1]
    _draw_predictions(data, {name: models[name] for name in (first, last)}, output / "predictions.png")

    rows = [[trainer, *figures.values()] for trainer, figures in summary.items()]
    say("\n" + tabulate(rows, ["Accuracy, %", "Base", "New", "Harmonic mean"], floatfmt=".1f"))
    sample = shlex.quote(str(data.root / data.test.paths[0]))
    say(
        f"\nSample predictions: {output / 'predictions.png'}\n\nNext:\n"
        f"  m3pl predict {shlex.quote(str(models[last]))} {sample} --top-k 3\n"
        f"  m3pl reproduce base2new --suite {POCKET} --seeds 1\n"
        f"  m3pl train --trainer {last} --data YOUR_FOLDER_OF_CLASS_FOLDERS    # downloads ViT-B/16"
    )


def _draw_predictions(data: Splits, models: dict[str, Path], path: Path) -> None:
    """The first test images of every class, each told apart within its own half, base or new."""
    from matplotlib.figure import Figure

    count, middle = len(data.classnames), (len(data.classnames) + 1) // 2
    figure = Figure(figsize=(1.45 * count, 1.95 * PICTURE_ROWS + 0.6))
    figure.subplots_adjust(left=0.01, right=0.99, top=0.83, bottom=0.09, hspace=0.55)
    axes = figure.subplots(PICTURE_ROWS, count)
    for half, labels in {"Base classes": range(middle), "New classes, unseen in tuning": range(middle, count)}.items():
        figure.text((labels[0] + len(labels) / 2) / count, 0.94, half, ha="center", fontsize=14)
        classifiers = {name: load(run, [data.classnames[label] for label in labels]) for name, run in models.items()}
        for label in labels:
            axes[0, label].set_title(data.classnames[label], fontweight="bold")
            for axis, row in zip(axes[:, label], (data.test.labels == label).nonzero()[0], strict=False):
                image = read_image(data.root / data.test.paths[row], upright=False)
                axis.imshow(image)
                axis.axis("off")
                for line, (name, classifier) in enumerate(classifiers.items()):
                    guess = classifier.predict(image)[0][0][0]
                    colour = "#1a7f37" if guess == data.classnames[label] else "#cf222e"
                    axis.text(
                        0.5,
                        -0.14 - 0.15 * line,
                        f"{name}: {guess}",
                        color=colour,
                        fontsize=8,
                        ha="center",
                        transform=axis.transAxes,
                    )
    figure.savefig(path, dpi=110)
