"""A backbone's tokenizer, without padding or silent truncation."""

from __future__ import annotations

import string
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

_WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)


class Tokenizer(ABC):
    size: int  # of the vocabulary
    start: tuple[int, ...] = ()  # what opens every sentence
    end: int
    padding: int = 0
    unknown: int | None = None

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """The tokens of ``text``, without start and end tokens."""

    @abstractmethod
    def decode(self, tokens: Iterable[int]) -> str: ...

    def spells(self, text: str) -> bool:
        """Whether the model gets to see anything of ``text``, and no token for an unknown letter."""
        tokens = self.encode(text)
        return bool(tokens) and self.unknown not in tokens


class OpenAITokenizer(Tokenizer):
    size, start, end = 49408, (49406,), 49407

    @cached_property
    def _pairs(self) -> Any:
        from open_clip.tokenizer import SimpleTokenizer

        return SimpleTokenizer()

    def encode(self, text: str) -> list[int]:
        return list(self._pairs.encode(text))

    def decode(self, tokens: Iterable[int]) -> str:
        return str(self._pairs.decode(list(tokens))).strip()


class _PieceTokenizer(Tokenizer):
    """SigLIP's and SigLIP 2's. Both put the text in lower case, and SigLIP's also deletes ASCII punctuation."""

    def __init__(self, end: str, padding: str, unknown: str, *, keeps_punctuation: bool) -> None:
        self.end, self.padding, self.unknown = (self._token(piece) for piece in (end, padding, unknown))
        self._keeps_punctuation = keeps_punctuation

    @abstractmethod
    def _token(self, piece: str) -> int: ...

    def _cleaned(self, text: str) -> str:
        return " ".join((text if self._keeps_punctuation else text.translate(_WITHOUT_PUNCTUATION)).lower().split())


class JsonTokenizer(_PieceTokenizer):
    """From a tokenizer.json."""

    def __init__(self, path: Path, end: str, padding: str, unknown: str, *, keeps_punctuation: bool) -> None:
        import tokenizers

        self._pieces = tokenizers.Tokenizer.from_file(str(path))
        self._pieces.no_padding()
        self._pieces.no_truncation()
        self.size = self._pieces.get_vocab_size()
        super().__init__(end, padding, unknown, keeps_punctuation=keeps_punctuation)

    def _token(self, piece: str) -> int:
        return self._pieces.get_vocab()[piece]

    def encode(self, text: str) -> list[int]:
        return list(self._pieces.encode(self._cleaned(text), add_special_tokens=False).ids)

    def decode(self, tokens: Iterable[int]) -> str:
        return str(self._pieces.decode(list(tokens), skip_special_tokens=False)).strip()


class SentencePieceTokenizer(_PieceTokenizer):
    """From a SentencePiece model, which is all that transformers saves of SigLIP's tokenizer."""

    def __init__(self, path: Path, end: str, padding: str, unknown: str, *, keeps_punctuation: bool) -> None:
        from sentencepiece import SentencePieceProcessor

        self._pieces = SentencePieceProcessor(model_file=str(path))
        self.size = self._pieces.vocab_size()
        super().__init__(end, padding, unknown, keeps_punctuation=keeps_punctuation)

    def _token(self, piece: str) -> int:
        return int(self._pieces.piece_to_id(piece))

    def encode(self, text: str) -> list[int]:
        return list(self._pieces.encode(self._cleaned(text)))

    def decode(self, tokens: Iterable[int]) -> str:
        return str(self._pieces.decode(list(tokens))).strip()
