"""Read a file of CLIP weights without running code from it."""

from __future__ import annotations

import hashlib
import os
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from ..errors import InputError, first_line, refuse_lfs_pointer

TRUST_VARIABLE = "M3PL_TRUST_TORCHSCRIPT"
OPENAI_SHA256 = {
    "ViT-B/16": "5806e77cd80f8b59890b7e101eabd078d9fb84e6937f9e85e4ecb61988df416f",
    "ViT-B/32": "40d365715913c9da98579312b702a82c18be219cc2a73407c4526f58eba950af",
    "ViT-L/14": "b8cca3fd41ae0c99ba7e8951adf17d267cdb84cd88be6f7c2e0eca1737a03836",
    "ViT-L/14@336px": "3035c92b350959924f9f00213499208652fc7ea050643e8b385c2dac08641f02",
    "RN50": "afeb0e10f9e5a86da6080e35cf09123aca3b358a0c3e3b6c78a7b63bc04b6762",
    "RN101": "8fa8567bab74a42d41c5915025a8e4538c3bdbe8804a470a72f30b0d94fab599",
    "RN50x4": "7e526bd135e493cef0776de27d5f42653e6b4c8bf9e0f653bb11773263205fdd",
    "RN50x16": "52378b407f34354e150460fe41077663dd5b39c54cd0bfd2b27167a4a06ec9aa",
}
_NOT_WEIGHTS = ("input_resolution", "context_length", "vocab_size", "attn_mask")


def read_state(path: Path) -> dict[str, Tensor]:
    """Return the tensors of a safetensors file, a saved state dict or one of OpenAI's archives."""
    if not path.is_file():
        raise InputError(f"Weights file {path} does not exist. Correct the path, or use --backbone ViT-B/16.")
    refuse_lfs_pointer(path)
    try:
        content = _read(path)
    except InputError:
        raise
    except Exception as error:  # each reader has its own family of errors for a damaged file
        raise InputError(
            f"Cannot read {path} as weights ({first_line(error)}). "
            "Download it again, or save a plain state dict or a safetensors file."
        ) from None
    if isinstance(content, dict):
        content = content.get("state_dict", content)
    if not isinstance(content, dict) or not all(isinstance(value, Tensor) for value in content.values()):
        raise InputError(f"{path} is not a state dict. Save the model's state_dict() and pass that file.")
    state = {key.removeprefix("module."): value for key, value in content.items() if key not in _NOT_WEIGHTS}
    if "token_embedding.scale" in state:  # a token table in int8, with one scale a row
        state["token_embedding.weight"] = state["token_embedding.weight"] * state.pop("token_embedding.scale").float()
    return state


def is_torchscript(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.lower().endswith("/constants.pkl") for name in archive.namelist())


def file_digest(path: Path, algorithm: str = "sha256") -> str:
    digest = hashlib.new(algorithm, usedforsecurity=False)
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _read(path: Path) -> Any:
    if path.suffix == ".safetensors":
        return load_file(path)
    if not is_torchscript(path):
        return torch.load(path, map_location="cpu", weights_only=True)
    if os.environ.get(TRUST_VARIABLE) != "1" and file_digest(path) not in OPENAI_SHA256.values():
        raise InputError(
            f"{path} is a TorchScript archive, which can run code, and its SHA-256 is none of OpenAI's. "
            f"Download it again, or set {TRUST_VARIABLE}=1 if you trust it."
        )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the loader is deprecated, and nothing replaces it
        return torch.jit.load(path, map_location="cpu").state_dict()
