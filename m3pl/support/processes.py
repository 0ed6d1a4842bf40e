"""The processes that share one run. A single process needs no set-up."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

T = TypeVar("T")


@dataclass(frozen=True)
class Processes:
    rank: int = 0
    size: int = 1

    @classmethod
    def current(cls) -> Processes:
        return cls(dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else cls()

    @property
    def writes(self) -> bool:
        return self.rank == 0

    def share(self, count: int) -> slice:
        """This process's rows of ``count``. The first processes take what does not divide evenly."""
        each, extra = divmod(count, self.size)
        start = self.rank * each + min(self.rank, extra)
        return slice(start, start + each + (self.rank < extra))

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            tensor = tensor.contiguous()
            dist.all_reduce(tensor)
        return tensor

    def gather(self, own: Tensor, count: int, dim: int) -> Tensor:
        """Join every process's `share` of ``count`` rows. A sum of padded rows allows uneven shares."""
        if self.size == 1:
            return own
        whole = own.new_zeros(*own.shape[:dim], count, *own.shape[dim + 1 :])
        whole.narrow(dim, self.share(count).start, own.shape[dim]).copy_(own)
        return self.sum(whole)

    def collect(self, value: T) -> list[T]:
        """Every process's ``value``, by rank. It also makes the processes wait for one another."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def sum_gradients(self, parameters: Iterable[Tensor]) -> None:
        if self.size > 1:
            for parameter in (each for each in parameters if each.requires_grad):
                parameter.grad = self.sum(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad)


def launched_rank() -> int:
    return int(os.environ.get("RANK", 0)) if launched_size() > 1 else 0


def launched_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1


def join(device: torch.device) -> Processes:
    """Join the other processes if `torchrun` started this one."""
    if launched_size() > 1 and not dist.is_initialized():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return Processes.current()


@contextmanager
def leaving_afterwards() -> Iterator[None]:
    """Undo a `join` made inside. After an error it does not: that could wait for ever for the other processes."""
    was_joined = Processes.current().size > 1
    yield
    if Processes.current().size > 1 and not was_joined:
        dist.destroy_process_group()
