"""PEFT's LoRA, merged into the weights that it adapts."""

import collections
import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from conversion.errors import ConversionError
from conversion.json_files import read_json
from conversion.recognition import plain_name
from conversion.sources import ADAPTER_CONFIG
from conversion.tensor_files import Tensor, Tensors

# What stands in for a missing adapter_config.json.
ADAPTER_SETTINGS = ("lora_alpha", "use_rslora")
_REMEDY = "Merge it with PEFT's merge_and_unload(), and convert the result."
# A state dict has the adapter's name after each part, and an adapter's own file does not.
_PART = re.compile(
    r"(?P<module>.+)\.lora_(?P<part>(?:embedding_)?[AB]|magnitude_vector)"
    r"(?:\.(?!weight$|bias$)(?P<adapter>[^.]+))?(?:\.weight|(?P<bias>\.bias))?"
)
_SAVED_MODULE = re.compile(r"\.modules_to_save\.([^.]+)(?=\.)")
# Options that the merge follows, or that its tensors show, or that act only in training. PEFT itself
# ignores `fan_in_fan_out` on the kinds of layer that these encoders have.
_UNDERSTOOD = re.compile(
    r"r|lora_(alpha|bias|dropout)|use_(rslora|dora)|(rank|alpha|layers)_pattern|bias|fan_in_fan_out"
    r"|(target|exclude)_modules|modules_to_save|layers_to_transform|init_lora_weights|inference_mode"
    r"|(peft|task)_type|peft_version|base_model_name_or_path|revision|auto_mapping|megatron_core"
    r"|qalora_group_size|(eva|corda|loftq|runtime)_config|ensure_weight_tying"
)
# The others, such as PiSSA, take a part out of the base's weights before training.
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "nora")


@dataclasses.dataclass(frozen=True)
class _Merged:
    """A tensor that `np.asarray` computes. A layer that is never read, as a head is not, costs nothing."""

    shape: tuple[int, ...]
    compute: Callable[[], np.ndarray]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.compute()


@dataclasses.dataclass(frozen=True)
class Lora:
    """`file` has the factors. `settings` are those of an `adapter_config.json`."""

    file: Path
    settings: Mapping[str, Any]

    @classmethod
    def of(cls, file: Path, chosen: Mapping[str, Any]) -> "Lora":
        described = file.with_name(ADAPTER_CONFIG)
        if not described.is_file():
            return cls(file, chosen)
        if chosen:
            raise ConversionError(f"{next(iter(chosen))} cannot be set: {described} describes the adapter.")
        settings = {"r": 8, "lora_alpha": 8} | read_json(described)
        if (kind := settings.get("peft_type", "LORA")) != "LORA":
            raise ConversionError(f"{described} describes {kind}, and only LoRA can be merged. {_REMEDY}")
        if others := [key for key, value in settings.items() if value and not _UNDERSTOOD.fullmatch(key)]:
            raise ConversionError(f"{described} sets {others[0]}, which cannot be merged here. {_REMEDY}")
        return cls(file, settings)

    def merge_within(self, tensors: Tensors) -> Tensors:
        """The state dict of a model that PEFT has wrapped, as the plain model's."""
        names = {m["adapter"] for name in tensors if (m := _PART.fullmatch(name))}
        names |= {m[1] for name in tensors if (m := _SAVED_MODULE.search(name))}
        if len(names) > 1:
            raise ConversionError(
                f"{self.file} holds several adapters ({', '.join(sorted(map(str, names)))}), and does not "
                "say which is active. Merge that one with PEFT's merge_and_unload(), and convert the result."
            )
        kept = {_SAVED_MODULE.sub("", n): t for n, t in tensors.items() if ".original_module." not in n}
        return self._merge({}, kept, plain_name)

    def merge_into(self, base: Tensors, adapter: Tensors, rename: Callable[[str], str]) -> Tensors:
        """`rename` gives the `base`'s name for a tensor of the `adapter`."""
        if (start := self.settings.get("init_lora_weights", True)) not in _KEEP_THE_BASE:
            raise ConversionError(f"{self.file} was initialised by {start}, which alters the base. {_REMEDY}")
        return self._merge(base, adapter, rename)

    def _merge(self, base: Tensors, adapter: Tensors, rename: Callable[[str], str]) -> Tensors:
        merged, layers = dict(base), collections.defaultdict[str, dict[str, Tensor]](dict)
        for name, tensor in adapter.items():
            if match := _PART.fullmatch(name):
                layers[match["module"]][match["part"] + (match["bias"] or "")] = tensor
            else:  # Trained whole, as `modules_to_save` and biases are.
                merged[rename(name)] = tensor
        for module, parts in layers.items():
            for kind in ("weight", "bias") if "B.bias" in parts else ("weight",):
                name = rename(f"{module}.{kind}")
                if name in merged:
                    merged[name] = self._adapted(merged[name], module, kind, parts)
                else:  # For the name table to drop with a head, or else to refuse.
                    merged[rename(f"{module}.lora_A")] = next(iter(parts.values()))
        return merged

    def _adapted(self, tensor: Tensor, module: str, kind: str, parts: Tensors) -> Tensor:
        def compute() -> np.ndarray:
            if (stored := np.asarray(tensor)).dtype.kind in "biu":
                return stored  # The name table refuses quantised weights.
            factors = {part: np.asarray(each).astype(np.float32) for part, each in parts.items()}
            try:
                down = factors["embedding_A" if "embedding_A" in factors else "A"]
                with np.errstate(all="ignore"):  # And it refuses what is not finite.
                    return _add(stored.astype(np.float32), kind, factors, self._scale(module, len(down)))
            except ConversionError:
                raise
            except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError, re.error) as error:
                raise ConversionError(
                    f"The LoRA of {plain_name(module)} in {self.file} does not fit that layer or its own "
                    "settings. Give the base and the adapter_config.json that it was trained with."
                ) from error

        return _Merged(tensor.shape, compute)

    def _scale(self, module: str, rank: int) -> float:
        if "lora_alpha" not in self.settings:
            raise ConversionError(
                f"{self.file} holds LoRA factors, but not their scale. Put its {ADAPTER_CONFIG} beside it, "
                "or run `medseg convert` on it with --set lora_alpha=..., and use_rslora=true if it had that."
            )
        name = plain_name(module.rpartition("base_model.model.")[2])

        def setting(patterns: str, default: Any) -> Any:
            stated = (self.settings.get(patterns) or {}).items()
            return next((value for key, value in stated if re.match(rf"(.*\.)?({key})$", name)), default)

        if setting("rank_pattern", self.settings.get("r", rank)) != rank:
            raise ValueError("another rank")
        alpha = setting("alpha_pattern", self.settings["lora_alpha"])
        return alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)


def _add(tensor: np.ndarray, kind: str, factors: Mapping[str, np.ndarray], scale: float) -> np.ndarray:
    if kind == "bias":
        update = factors["B.bias"]
    elif factors.keys() == {"embedding_A", "embedding_B"}:
        update = (factors["embedding_B"] @ factors["embedding_A"]).T
    else:  # A convolution's B has a kernel of one pixel.
        update = np.tensordot(factors["B"].reshape(factors["B"].shape[:2]), factors["A"], 1)
    if update.shape != tensor.shape:
        raise ValueError("another shape")
    tensor = tensor + scale * update
    if "magnitude_vector" not in factors:
        return tensor
    # DoRA keeps each row's direction, and learns its length.
    lengths = np.sqrt(np.square(tensor).sum(tuple(range(1, tensor.ndim)), keepdims=True))
    return tensor * (factors["magnitude_vector"].reshape(lengths.shape) / lengths)


def has_lora(tensors: Tensors) -> bool:
    return any(map(_PART.fullmatch, tensors))
