"""Prompts to token ids, never cut and never padded."""

import dataclasses
import os
import re
import zlib
from pathlib import Path

from tokenizers import Tokenizer

from conversion.sources import VOCABULARIES
from medseg_jax.data.formats.tables import MAX_PROMPT_CHARACTERS
from medseg_jax.errors import UserError
from medseg_jax.models.bases import PretrainedBase
from medseg_jax.models.saved import SavedModel

_FILE = "tokenizer.json"
_SHORTEST_BUCKET = 32


@dataclasses.dataclass(frozen=True)
class PromptTokenizer:
    """A random text encoder has no `published` tokenizer. It gets a start token and a hash of each word."""

    published: Tokenizer | None
    vocabulary: int
    max_length: int

    @classmethod
    def of(
        cls, base: PretrainedBase | None, saved: SavedModel | None, vocabulary: int, max_length: int
    ) -> "PromptTokenizer":
        published = None
        if base and saved and (saved.folder / _FILE).exists():
            published = Tokenizer.from_str((saved.folder / _FILE).read_text())
        elif base:
            published = load_tokenizer(base.repository.folder)
        return cls(published, vocabulary, max_length)

    def __call__(self, prompt: str) -> list[int]:
        if len(prompt) <= MAX_PROMPT_CHARACTERS:
            ids = self.published.encode(prompt).ids if self.published else self._hash_words(prompt)
            if len(ids) <= self.max_length:
                return ids
        raise UserError(
            f"The prompt that begins {prompt[:60]!r} is longer than the {self.max_length} tokens that the "
            "text encoder reads. Shorten it."
        )

    def bucket(self, tokens: int) -> int:
        """The length to pad to: one of a few, so that compiled code is reused."""
        return min(max(_SHORTEST_BUCKET, 1 << (tokens - 1).bit_length()), self.max_length)

    def files(self) -> dict[str, str]:
        return {_FILE: self.published.to_str()} if self.published else {}

    def _hash_words(self, prompt: str) -> list[int]:
        words = re.findall(r"\w+|\S", prompt.lower())
        return [0, *(1 + zlib.crc32(word.encode()) % (self.vocabulary - 1) for word in words)]


def load_tokenizer(folder: Path) -> Tokenizer:
    """A repository's tokenizer as `transformers` sets it up, in a form that loads again without it."""
    if not any((folder / name).is_file() for name in VOCABULARIES):
        # `transformers` would make one up that reads every word as unknown.
        raise UserError(f"{folder} has no tokenizer.json, vocab.txt or vocab.json. Copy its tokenizer there.")
    import transformers  # Slow to import, and saved models do without it.

    loaded = transformers.AutoTokenizer.from_pretrained(os.fspath(folder), trust_remote_code=False)
    tokenizer = loaded.backend_tokenizer
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
