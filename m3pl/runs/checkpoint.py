"""A saved model in memory, and our file format for it: safetensors, with JSON in the header."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from clip_patch.errors import InputError, first_line
from m3pl.config.defaults import DEFAULT_TEMPLATE, TRAINER, Flat
from m3pl.data.descriptions import Descriptions
from m3pl.methods import Classes, Wording
from m3pl.methods.registry import METHODS, MethodKind, migrated
from m3pl.runs.history import History
from m3pl.support.installation import VERSION
from m3pl.support.storage import write_atomically

FORMAT_VERSION = 3  # docs/runs.md says what each version added
HEADER_KEY = "m3pl"
MODULE_KEY = "m3pl_module"
CHECKSUM_KEY = "m3pl_checksum"
BUFFER = "buffer/"  # how a buffer's name starts in `resume`


class NewerFormat(InputError):
    """The file is whole, and this release cannot read it."""


@dataclass
class Checkpoint:
    config: Flat  # for a lineage file, only what it reveals
    learnt: dict[str, Tensor]
    resume: dict[str, Tensor] = field(default_factory=dict)  # the method's buffers, and the optimiser's state
    classnames: list[str] = field(default_factory=list)
    template: str = ""
    ensemble_template: bool = True
    dataset: str = ""  # the registered name of the data set that the classes are of, if any
    descriptions: Descriptions | None = None  # the whole file's, if predicting may need them
    wording: Wording | None = None
    backbone_sha256: str = ""
    epoch: int = 0  # how many were completed
    step: int = 0  # how many steps of the following epoch were taken
    epochs: int = 0  # of the whole run, where OPTIM.MAX_EPOCH does not say it
    seconds: float = 0  # of training so far
    steps_by_precision: dict[str, int] = field(default_factory=dict)  # such as {"bfloat16": 150}
    val_result: float | None = None
    is_best: bool = False
    seen: list[str] = field(default_factory=list)  # fingerprints of the unlabelled training images
    history: History | None = None  # None if it records none
    decision: dict[str, Any] = field(default_factory=dict)  # what `m3pl.fit` puts around the method: JSON or tensors
    module: str = ""  # where its method was defined; only ever shown, never imported
    # Not stored:
    path: Path = Path()
    from_lineage: bool = False  # then `learnt` is the file's whole state dict, under the lineage's keys

    @property
    def trainer(self) -> str:
        return str(self.config[TRAINER])

    @property
    def kind(self) -> MethodKind:
        if self.trainer not in METHODS.all():
            module = self.module if self.module not in ("", "__main__") else "MODULE"
            raise InputError(
                f"{self.path} was trained with {self.trainer}, a method that is not loaded. Pass --import {module} "
                f"(or the path of its .py file), or in Python import {module} first."
            )
        return METHODS.get(self.trainer)

    @property
    def unfinished(self) -> bool:
        epochs = self.epochs or self.config.get("OPTIM.MAX_EPOCH", 0)
        return not self.is_best and (self.step > 0 or 0 < self.epoch < epochs)

    @property
    def position(self) -> str:
        """Return how far training had come, as its file is named: "3" for three epochs, "3+2" for two steps more."""
        return f"{self.epoch}+{self.step}" if self.step else str(self.epoch)

    @property
    def position_in_words(self) -> str:
        return f"step {self.step} of epoch {self.epoch + 1}" if self.step else f"epoch {self.epoch}"

    @property
    def stage(self) -> str:
        """Which of its run's models it is."""
        return "best" if self.is_best else self.position if self.unfinished else "last"

    @property
    def sha256(self) -> str:
        """Of its tensors and its training seed: the same in every copy."""
        buffers = {name: tensor for name, tensor in self.resume.items() if name.startswith(BUFFER)}
        return _digest(f"{self.trainer} {self.config.get('SEED') if self.learnt else ''}", self.learnt | buffers)

    @property
    def stored_class_count(self) -> int:
        """How many classes a lineage file's sentences are of; 0 if it stores none."""
        return next((len(value) for key, value in self.learnt.items() if key.endswith("token_suffix")), 0)

    def classes(self, names: Sequence[str]) -> Classes:
        """Return these classes, worded as its own were."""
        template = self.template or DEFAULT_TEMPLATE
        return Classes(tuple(names), template, self.ensemble_template, 0, self.dataset, self.descriptions)

    def header(self) -> str:
        left_out = ("learnt", "resume", "module", "path", "from_lineage")
        described = {item.name: getattr(self, item.name) for item in fields(self) if item.name not in left_out}
        described["decision"] = {key: value for key, value in self.decision.items() if not isinstance(value, Tensor)}
        described["wording"] = self.wording and asdict(self.wording)
        described["descriptions"] = self.descriptions and self.descriptions.by_name
        described["history"] = self.history and self.history.as_json()
        return json.dumps({"format_version": FORMAT_VERSION, "written_by": VERSION, **described})

    @classmethod
    def from_header(cls, header: str, path: Path, learnt: dict[str, Tensor]) -> Checkpoint:
        described = json.loads(header)
        if described.pop("format_version") > FORMAT_VERSION:
            raise NewerFormat(f"{path} was written by m3pl {described['written_by']}, in a newer format. Upgrade m3pl.")
        del described["written_by"]
        if wording := described["wording"]:
            described["wording"] = Wording(**wording | {"words": tuple(wording["words"])})
        if by_name := described.get("descriptions"):
            described["descriptions"] = Descriptions.from_mapping(by_name, str(path))
        described["history"] = described.get("history") and History.from_json(described["history"])
        described["config"] = migrated(described["config"])
        return cls(learnt=learnt, path=path, **described)


def _digest(prefix: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(prefix.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(name.encode())
        digest.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write_safetensors(checkpoint: Checkpoint, path: Path) -> None:
    groups = {"learnt": checkpoint.learnt, "resume": checkpoint.resume, "decision": checkpoint.decision}
    tensors = {
        f"{group}/{name}": tensor.detach().to("cpu", copy=True).contiguous()
        for group, named in groups.items()
        for name, tensor in named.items()
        if isinstance(tensor, Tensor)
    }
    metadata = {HEADER_KEY: checkpoint.header(), MODULE_KEY: checkpoint.module, CHECKSUM_KEY: _digest("", tensors)}
    write_atomically(path, save(tensors, metadata))


def read_safetensors(path: Path, advice_if_damaged: str = "Use another copy or epoch.") -> Checkpoint:
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            if (header := metadata.get(HEADER_KEY)) is None:
                raise InputError(f"{path} holds no m3pl prompts. If it is a CLIP, pass it as --backbone.")
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118 (it is no mapping)
        groups: dict[str, dict[str, Tensor]] = {"learnt": {}, "resume": {}, "decision": {}}
        for key, tensor in tensors.items():
            group, _, name = key.partition("/")
            groups[group][name] = tensor
        checkpoint = Checkpoint.from_header(header, path, groups["learnt"])
    except (SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise InputError(f"The checkpoint {path} is damaged ({first_line(error)}). {advice_if_damaged}") from None
    if CHECKSUM_KEY in metadata and metadata[CHECKSUM_KEY] != _digest("", tensors):
        raise InputError(
            f"The checkpoint {path} is damaged (its tensors do not match their checksum). {advice_if_damaged}"
        )
    checkpoint.resume, checkpoint.module = groups["resume"], metadata.get(MODULE_KEY, "")
    checkpoint.decision |= groups["decision"]
    return checkpoint
