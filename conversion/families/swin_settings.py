"""The settings of a Swin that has no Hugging Face `config.json`."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from conversion.errors import ConversionError
from conversion.families.shapes import Shapes, Unknown
from conversion.tensor_files import Tensors

_TIMM_ARGUMENTS = {
    "img_size": "image_size",
    "window_size": "window_size",
    "pretrained_window_sizes": "pretrained_window_sizes",
}


def infer_settings(version: int, shapes: Shapes) -> dict[str, Any]:
    width, _, patch, _ = shapes.of("patches/kernel", 4)
    stages = range(shapes.count("stage_{}_block_0/mlp_norm/scale"))
    attentions = [shapes.under(f"stage_{stage}_block_0/attention") for stage in stages]
    settings = {
        "patch_size": patch,
        "embed_dim": width,
        "depths": [shapes.count(f"stage_{stage}_block_{{}}/mlp_norm/scale") for stage in stages],
        "mlp_ratio": shapes.of("stage_0_block_0/mlp/expand/kernel", 2)[0] / width,
        "qkv_bias": attentions[0].has("query/bias"),
        "layer_norm_eps": 1e-5,
    }
    if version == 2:
        heads = [attention.of("logit_scale", 3)[0] for attention in attentions]
        return settings | {"num_heads": heads} | _v2_windows(shapes.tensors, len(stages), patch)
    tables = [attention.of("position_table", 2) for attention in attentions]
    window = (math.isqrt(tables[0][0]) + 1) // 2
    # V1 fits its windows to each input, so any size that they divide describes it.
    sizes = {"window_size": window, "image_size": window * patch * 2 ** stages[-1]}
    return settings | {"num_heads": [heads for _, heads in tables]} | sizes


def _v2_windows(tensors: Tensors, stages: int, patch: int) -> dict[str, Any]:
    """V2's parameters suit any window. Only Microsoft's files record theirs, in constant buffers."""
    settings: dict[str, Any] = {
        "image_size": Unknown("the size that it was trained at, such as 256"),
        "window_size": Unknown("such as 8"),
        "pretrained_window_sizes": Unknown(
            f"{','.join('0' * stages)} unless it was fine-tuned from other windows, such as 12,12,12,6"
        ),
    }
    tables = [tensors.get(f"layers.{stage}.blocks.0.attn.relative_coords_table") for stage in range(stages)]
    if any(table is None for table in tables):
        return settings
    windows, pretrained = zip(*(_windows_of(np.asarray(table, np.float32)) for table in tables), strict=True)
    settings["window_size"] = windows[0]
    settings["pretrained_window_sizes"] = [0] * stages if pretrained == windows else list(pretrained)
    if (mask := tensors.get("layers.0.blocks.1.attn_mask")) is not None:
        settings["image_size"] = math.isqrt(mask.shape[0]) * windows[0] * patch
    return settings


def _windows_of(offsets: np.ndarray) -> tuple[int, int]:
    """The two arguments that make `log_spaced_offsets` give this table."""
    window, reach = (offsets.shape[1] + 1) // 2, (8 ** float(offsets.max()) - 1) / 8
    return window, 1 + round((window - 1) / reach) if reach else window


def timm_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """The windows and image size in a `config.json` of `timm`'s, which mostly states them in a name."""
    settings: dict[str, Any] = {}
    if "input_size" in config.get("pretrained_cfg", {}):
        settings["image_size"] = config["pretrained_cfg"]["input_size"][-1]
    name = str(config.get("architecture"))
    if match := re.fullmatch(r"swinv2_[a-z]+_window(\d+)_\d+", name):
        settings |= {"window_size": int(match[1]), "pretrained_window_sizes": [0] * 4}
    elif match := re.fullmatch(r"swinv2_[a-z]+_window(\d+)to(\d+)_(\d+)to\d+", name):
        before, window, size_before = map(int, match.groups())
        pretrained = [min(before, size_before // stride) for stride in (4, 8, 16, 32)]
        settings |= {"window_size": window, "pretrained_window_sizes": pretrained}

    arguments = config.get("model_args", {})
    if arguments.get("act_layer", "gelu") != "gelu" or arguments.get("always_partition"):
        raise ConversionError("was built with act_layer or always_partition, which are not supported.")
    return settings | {ours: arguments[key] for key, ours in _TIMM_ARGUMENTS.items() if key in arguments}
