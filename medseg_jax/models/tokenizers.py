"""Prompts to token ids, never cut and never padded."""

import dataclasses
import json
import re
import zlib
from typing import Any

from tokenizers import Tokenizer

from conversion.checksums import checksums
from conversion.sources import TOKENIZER_FILES, Repository, has_tokenizer
from conversion.tokenizer_files import plain_reading, read_tokenizer, require_fitting_tokenizer
from medseg_jax.data.formats.tables import MAX_PROMPT_CHARACTERS
from medseg_jax.errors import UserError
from medseg_jax.models.bases import PretrainedBase
from medseg_jax.models.proofs import check_once
from medseg_jax.models.saved import TOKENIZER, SavedModel

_SHORTEST_BUCKET = 32
# Shows what a tokenizer does to case, accents, punctuation, digits, other scripts and long texts.
_PROBE = "The LEFT lung's  Sjögren-like lesions (3.5 cm), 肺 ☃.\n" * 100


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
        if base and saved and saved.tokenizer is not None:
            published = _parse(saved.tokenizer, saved.folder / TOKENIZER)
            if not saved.has_checksums:
                require_encoders_tokenizer(
                    saved.tokenizer, saved.folder / TOKENIZER, base.repository, vocabulary
                )
        elif base:
            published = read_tokenizer(base.repository.folder)
            require_fitting_tokenizer(published, vocabulary, base.repository.config(), base.repository.folder)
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
        return {TOKENIZER: self.published.to_str()} if self.published else {}

    def _hash_words(self, prompt: str) -> list[int]:
        words = re.findall(r"\w+|\S", prompt.lower())
        return [0, *(1 + zlib.crc32(word.encode()) % (self.vocabulary - 1) for word in words)]


def require_encoders_tokenizer(content: bytes, file: object, encoder: Repository, vocabulary: int) -> None:
    """For the `content` of a `file` without a checksum. The `encoder` has `vocabulary` embeddings."""

    def check() -> None:
        stored = _parse(content, file)
        if not has_tokenizer(encoder.folder):
            require_fitting_tokenizer(stored, vocabulary, encoder.config(), file)
            return
        own, readings = _behaviour(stored), (read(encoder.folder) for read in (plain_reading, read_tokenizer))
        if not any(_behaviour(each) == own for each in readings if each):
            raise UserError(
                f"{file} is not the tokenizer of the encoder in {encoder.folder}. Put back whichever of the "
                "two was changed since training."
            )

    check_once(check, content, checksums(encoder.folder, TOKENIZER_FILES), vocabulary, encoder.config())


def _parse(content: bytes, file: object) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_buffer(content)
        tokenizer.encode(_PROBE)
    except Exception as error:  # `tokenizers` raises nothing more specific.
        raise UserError(f"{file} is truncated or damaged ({str(error)[:200]}). Copy it again.") from error
    return tokenizer


def _behaviour(tokenizer: Tokenizer) -> tuple[Any, ...]:
    """Not its whole text, which differs between versions of `transformers`."""
    merges = json.loads(tokenizer.to_str())["model"].get("merges")
    return tokenizer.get_vocab(), merges, tokenizer.encode(_PROBE).ids, tokenizer.encode("").ids
