"""Accuracy against cost for the variants of M³PL, each paired by seed with the exact method. It resumes."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks.tradeoff_costs import costs
from benchmarks.tradeoff_figures import EACH_PAIR, Variant, gather_figures
from benchmarks.tradeoff_report import EXACT, plot, table
from clip_patch.errors import InputError
from m3pl.api.request import RunRequest
from m3pl.cli.arguments import add_root, counts, listed
from m3pl.cli.process import Parser, messages_on, reported, set_up_worker
from m3pl.config.protocols import BASE2NEW, CROSS_DATASET, DOMAIN_GENERALIZATION
from m3pl.data.dataset import dataset_by_config
from m3pl.data.sampling import subsample_classes
from m3pl.experiments import sweep
from m3pl.experiments.runs import Run
from m3pl.experiments.study import Study
from m3pl.support.storage import write_json

Chains = list[list[Run]]
EARLY_EXIT = 2.5


def trained(study: Study, folder: str, trainer: str, overrides: Mapping[str, object] = {}) -> Chains:
    """The runs of base-to-new and both transfer protocols. Those two may share their training run."""
    by_training: dict[Path, list[Run]] = {}
    for protocol in (BASE2NEW, CROSS_DATASET, DOMAIN_GENERALIZATION)[: 1 if study.datasets else 3]:
        own = replace(
            study,
            protocol=protocol,
            trainers=[trainer],
            output=study.output / folder,
            asked=study.asked.overridden(overrides),
        )
        for first, *others in own.chains():
            by_training.setdefault(first.folder, [first]).extend(others)
    return list(by_training.values())


def evaluated(exact: Chains, output: Path, overrides: Mapping[str, object]) -> Chains:
    return [
        [replace(run, output=output, model=chain[0].folder, asked=run.asked.overridden(overrides)) for run in chain]
        for chain in exact
    ]


def distilled(exact: Chains, output: Path, *, adapted: bool) -> Chains:
    """An adapted student also gets the new classes' names, and unlabelled training images of all classes."""
    chains = []
    for teacher, *tests in exact:
        location, asked = teacher.location, teacher.asked.overridden({"DISTILL.TEACHER": str(teacher.folder)})
        if adapted and location.stage != "train_base":
            continue
        if adapted:
            new = subsample_classes(
                dataset_by_config(location.dataset)(asked.settings.get("DATASET.ROOT", "")).read(), "new"
            ).classnames
            asked = asked.overridden(
                {"DISTILL.CLASSES": new, "DATASET.UNLABELLED": location.dataset, "DATASET.UNLABELLED_SHOTS": 64}
            )
        recipe = f"distilled_{location.recipe}"  # keeps two teachers of one data set apart
        student = Run(
            replace(location, trainer="IVLP", recipe=recipe),
            output,
            replace(asked, recipe_file="configs/trainers/IVLP/distilled.yaml"),
        )
        chains.append([student, *(student.evaluation(test.location.stage, test.location.dataset) for test in tests)])
    return chains


def variants(study: Study) -> list[Variant]:
    exact, output = trained(study, "exact", "M3PL"), study.output
    return [
        Variant("Zero-shot", trained(study, "zero_shot", "ZeroshotCLIP")),
        Variant(EXACT, exact),
        Variant("One of its pairs", exact, EACH_PAIR),
        Variant("Least entropy", exact, "min_entropy"),
        Variant("Greatest confidence", exact, "max_confidence"),
        Variant("Sampled pairs, k = 1", trained(study, "sampled", "M3PL", {"TRAINER.M3PL.PAIRS_PER_IMAGE": 1})),
        Variant("Early exit", evaluated(exact, output / "early_exit", {"TEST.EARLY_EXIT": EARLY_EXIT})),
        Variant("Distilled", distilled(exact, output / "distilled", adapted=False)),
        Variant("Distilled (adapted)", distilled(exact, output / "distilled_adapted", adapted=True)),
        Variant("Weighted pairs (adapted)", evaluated(exact, output / "weighed", {"TEST.WEIGH_PAIRS": True})),
        Variant("M3PLSRC", trained(study, "constrained", "M3PLSRC")),
    ]


def carry_out(all_variants: Sequence[Variant], devices: Sequence[str]) -> None:
    """The exact runs go first, because others read their models."""
    by_first = {chain[0].folder: chain for variant in all_variants for chain in variant.chains}
    exact = next(variant.chains for variant in all_variants if variant.name == EXACT)
    for chains in (exact, [chain for chain in by_first.values() if chain not in exact]):
        if failures := sweep.run_on_devices(chains, devices, set_up_worker) if devices else sweep.run_here(chains):
            folder, cause = next(iter(failures.items()))
            raise InputError(f"{len(failures)} runs failed, such as {folder}: {cause}")


def main(words: Sequence[str] | None = None) -> None:
    parser = Parser(prog="python -m benchmarks.tradeoffs", description=__doc__)
    parser.add_argument("--suite", default="paper", choices=["paper", "pocket"], help="paper is ViT-B/16")
    parser.add_argument("--datasets", nargs="+", metavar="NAME", help="base-to-new on these alone, and no transfer")
    parser.add_argument("--seeds", nargs="+", default=["1,2,3,4,5"], metavar="N", help="default: 1 to 5")
    parser.add_argument("--devices", nargs="+", metavar="DEVICE", help="one run at a time on each")
    parser.add_argument("--output-dir", type=Path, default=Path("output/tradeoffs"))
    add_root(parser)
    arguments = parser.parse_args(words)
    seeds, output = counts(arguments.seeds, "--seeds", 0), arguments.output_dir.absolute()
    asked = RunRequest(settings={"DATASET.ROOT": arguments.root})
    found = variants(Study(BASE2NEW, arguments.suite, [], seeds, output, listed(arguments.datasets), asked=asked))
    carry_out(found, listed(arguments.devices))
    figures = gather_figures(found, seeds, costs(found, seeds[0]))
    write_json(output / "tradeoffs.json", {"suite": arguments.suite, "seeds": seeds, "variants": figures})
    plot(figures, output / "tradeoffs.png")
    print(f"{table(figures)}\n\nEach seed's figures are in {output / 'tradeoffs.json'}, beside their plot.")


if __name__ == "__main__":
    with reported(), messages_on(sys.stdout):
        main()
