"""Prompts to token ids, never cut and never padded."""

import os
import re
import zlib
from pathlib import Path

from tokenizers import Tokenizer

from medseg_jax.errors import UserError


def load_tokenizer(folder: Path) -> Tokenizer:
    """A repository's tokenizer as `transformers` sets it up, in a form that loads again without it."""
    if not any((folder / name).is_file() for name in ("tokenizer.json", "vocab.txt")):
        # `transformers` would make one up that reads every word as unknown.
        raise UserError(
            f"{folder} has neither tokenizer.json nor vocab.txt. Copy the model's tokenizer there."
        )
    import transformers  # Slow to import, and saved models do without it.

    loaded = transformers.AutoTokenizer.from_pretrained(os.fspath(folder), trust_remote_code=False)
    tokenizer = loaded.backend_tokenizer
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def hash_words(prompt: str, vocabulary: int) -> list[int]:
    """Ids for a text encoder that has no vocabulary: a start token, then a hash of each word."""
    words = re.findall(r"\w+|\S", prompt.lower())
    return [0, *(1 + zlib.crc32(word.encode()) % (vocabulary - 1) for word in words)]
