"""A frozen text encoder that runs once per distinct prompt."""

import dataclasses
import functools
import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import cast

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from medseg_jax.models.tokenizers import PromptTokenizer
from medseg_jax.runtime.devices import in_precision
from medseg_nn import Bert
from medseg_nn.masks import Tree

_BATCH = 8


def _apply_to_words(bert: Bert, layers: Tree, words: Float[jax.Array, "b l e"], mask: jax.Array) -> jax.Array:
    """The table of words is most of a multilingual encoder, so only the rows in use go to the device."""
    module = bert.clone(config=dataclasses.replace(bert.config, vocabulary=mask.size))
    params = {**layers, "words": {"embedding": words.reshape(mask.size, -1)}}
    return cast(jax.Array, module.apply({"params": params}, np.arange(mask.size).reshape(mask.shape), mask))


class PromptEncoder:
    """Features wait in a nameless temporary file, so memory does not grow with the number of prompts.

    It is thread-safe, and a call leaves nothing behind that would change another's padding.
    """

    def __init__(self, module: Bert, params: Tree, tokenizer: PromptTokenizer) -> None:
        self.module, self.params, self.tokenizer = module, params, tokenizer
        self._apply = jax.jit(in_precision(module.dtype, functools.partial(_apply_to_words, module)))
        self._spans: dict[str, tuple[int, int]] = {}
        self._length = self.tokenizer.bucket(1)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.RLock()
        weakref.finalize(self, self._file.close)

    def prepare(self, prompts: Iterable[str]) -> None:
        """Encode a job's `prompts`, and pad at least to the longest one's bucket from now on."""
        with self._lock:
            self._length = self._encode_new(set(prompts))

    def __call__(
        self, prompts: Sequence[str]
    ) -> tuple[Float[np.ndarray, "b l e"], Bool[np.ndarray, "b l"], Int[np.ndarray, "b l"]]:
        """Padded features, a mask that is False at the padding, and the token ids."""
        with self._lock:
            length = self._encode_new(set(prompts))
            features = np.zeros((len(prompts), length, self.module.config.width), self.module.dtype)
            mask, ids = np.zeros(features.shape[:2], bool), np.zeros(features.shape[:2], np.int32)
            for row, prompt in enumerate(prompts):
                offset, tokens = self._spans[prompt]
                # A read of the file would give up the GIL for each prompt, and queue for it again.
                for array in (features, ids):
                    target = array[row, :tokens].reshape(-1).view(np.uint8).data
                    target[:] = self._mapped[offset : offset + len(target)]
                    offset += len(target)
                mask[row, :tokens] = True
        return features, mask, ids

    @functools.cached_property
    def _layers_on_device(self) -> Tree:
        layers = jax.device_put({name: tree for name, tree in self.params.items() if name != "words"})
        self.params = {**self.params, **layers}  # Which frees the host's copy.
        return layers

    def _encode_new(self, prompts: set[str]) -> int:
        """Returns the length to pad all the `prompts` to."""
        if new := [
            (prompt, self.tokenizer(prompt)) for prompt in sorted(prompts) if prompt not in self._spans
        ]:
            # One shape for all, so that the encoder compiles once.
            length, rows = (
                self.tokenizer.bucket(max(len(ids) for _, ids in new)),
                _BATCH if len(new) > 1 else 1,
            )
            for start in range(0, len(new), rows):
                self._encode(new[start : start + rows], rows, length)
        return max([self._length, *(self.tokenizer.bucket(self._spans[prompt][1]) for prompt in prompts)])

    def _encode(self, group: Sequence[tuple[str, list[int]]], rows: int, length: int) -> None:
        padded, mask = np.zeros((rows, length), np.int32), np.zeros((rows, length), bool)
        for row, (_, ids) in enumerate(group):
            padded[row, : len(ids)], mask[row, : len(ids)] = ids, True
        words = self.params["words"]["embedding"][padded]
        features = np.asarray(self._apply(self._layers_on_device, words, mask))
        for row, (prompt, ids) in enumerate(group):
            self._spans[prompt] = (self._file.seek(0, os.SEEK_END), len(ids))
            self._file.write(features[row, : len(ids)].tobytes() + padded[row, : len(ids)].tobytes())
        self._file.flush()
        self._mapped = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
