"""A text encoder's tokenizer, and what shows that it is another encoder's."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import BertWordPieceTokenizer, Tokenizer

from conversion.errors import ConversionError
from conversion.json_files import read_json
from conversion.sources import TOKENIZER_FILES, has_tokenizer

# Published encoders have spare embeddings, PubMedBERT as many as 5%.
_LEAST_SHARE_OF_VOCABULARY = 0.9


def read_tokenizer(folder: Path, source: object = None) -> Tokenizer:
    """A folder's tokenizer as `transformers` sets it up, in a form that loads again without it.

    Messages call the folder `source`, if that is given.
    """
    source = source or folder
    if not has_tokenizer(folder):
        # `transformers` would make one up that reads every word as unknown.
        raise ConversionError(
            f"{source} has no tokenizer.json, vocab.txt or vocab.json. Copy its tokenizer there."
        )
    check_tokenizer_files(folder)
    options = _own_casing(folder)
    import transformers  # Slow to import, and saved models do without it.

    try:
        loaded = transformers.AutoTokenizer.from_pretrained(
            os.fspath(folder), trust_remote_code=False, **options
        )
        tokenizer = loaded.backend_tokenizer
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode("\N{SNOWMAN}")  # Fails without a token for unknown words.
    except Exception as error:  # `tokenizers` raises nothing more specific.
        reason = str(error).strip().partition("\n")[0].rstrip(".")[:200]
        raise ConversionError(
            f"The tokenizer in {source} cannot be read ({reason}). Fetch it again."
        ) from error
    return tokenizer


def plain_reading(folder: Path) -> Tokenizer | None:
    """What `read_tokenizer` mostly gives, if the files allow it, without seconds to import `transformers`."""
    with contextlib.suppress(Exception):  # `tokenizers` raises nothing more specific.
        if (folder / "tokenizer.json").is_file():
            return Tokenizer.from_file(os.fspath(folder / "tokenizer.json"))
        settings = read_json(file) if (file := folder / "tokenizer_config.json").is_file() else {}
        bert = BertWordPieceTokenizer(
            str(folder / "vocab.txt"), lowercase=settings.get("do_lower_case", True)
        )
        return Tokenizer.from_str(bert.to_str())
    return None


def _own_casing(folder: Path) -> dict[str, bool]:
    """Unless a tokenizer_config.json says otherwise, `transformers` would lower a cased BERT's text."""
    if (folder / "tokenizer_config.json").is_file() or not (folder / "tokenizer.json").is_file():
        return {}
    normaliser = read_json(folder / "tokenizer.json").get("normalizer")
    is_cased = isinstance(normaliser, dict) and normaliser.get("lowercase") is False
    return {"do_lower_case": False} if is_cased else {}


def check_tokenizer_files(folder: Path) -> None:
    """`transformers` does not say which file is cut short."""
    for name in TOKENIZER_FILES:
        if name.endswith(".json") and (folder / name).is_file():
            read_json(folder / name)


def require_fitting_tokenizer(
    tokenizer: Tokenizer, vocabulary: int, config: Mapping[str, Any], source: object
) -> None:
    """The encoder has `vocabulary` embeddings and the `config.json` `config`. `source` has the tokenizer."""
    size = max(tokenizer.get_vocab().values(), default=-1) + 1
    if not _LEAST_SHARE_OF_VOCABULARY * vocabulary <= size <= vocabulary:
        raise ConversionError(
            f"The tokenizer in {source} is not the encoder's: it has {size} tokens, and the encoder "
            f"{vocabulary}. Give the one that the encoder was trained with."
        )
    for key, (stated, found) in _special_ids(tokenizer, config).items():
        if isinstance(stated, int) and found is not None and stated != found:
            raise ConversionError(
                f"The tokenizer in {source} is not the encoder's: its {key} is {found}, and the encoder's "
                f"{stated}. Give the one that the encoder was trained with, or correct its config.json."
            )


def _special_ids(tokenizer: Tokenizer, config: Mapping[str, Any]) -> dict[str, tuple[Any, int | None]]:
    """The encoder's and the tokenizer's, of those ids that published configurations state reliably."""
    first, *_, last = [*(frame := tokenizer.encode("").ids or [-1]), frame[-1]]
    paddings = (tokenizer.token_to_id(name) for name in ("[PAD]", "<pad>"))
    padding = next((found for found in paddings if found is not None), None)
    match config.get("model_type"):
        case "clip":
            text = config["text_config"]
            # Early files say 2 in error; their end token is the vocabulary's last.
            end = text.get("eos_token_id")
            return {"eos_token_id": (tokenizer.get_vocab_size() - 1 if end == 2 else end, last)}
        case "roberta" | "xlm-roberta":
            return {
                "pad_token_id": (config.get("pad_token_id", 1), padding),
                "bos_token_id": (config.get("bos_token_id"), first),
                "eos_token_id": (config.get("eos_token_id"), last),
            }
        # A BERT that names another family's tokenizer, as multilingual E5 does, keeps BERT's padding id.
        case "bert" | "distilbert" if not config.get("tokenizer_class"):
            return {"pad_token_id": (config.get("pad_token_id", 0), padding)}
    return {}
