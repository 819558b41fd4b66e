"""M2IB's settings β, σ and ℓ: the user's, or else the supplement's."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from medseg_jax.config.settings import Recipe
from medseg_jax.data.case import FolderSettings
from medseg_jax.errors import UserError


class Bottleneck(NamedTuple):
    beta: float
    sigma: float
    layer: int


# The supplement's Table 1, by word, for a CLIP of twelve blocks.
_PUBLISHED = {
    "polyp": Bottleneck(0.1, 2, 8),
    "skin melanoma": Bottleneck(0.1, 2, 10),
    "lung": Bottleneck(0.1, 1, 8),
}
_DEFAULT = Bottleneck(0.1, 1, 8)


def chosen_values(recipe: Recipe, word: str, own: FolderSettings) -> dict[str, Any]:
    """Those that the user set: for the image's `own` folder, the model, or a training folder of that word."""
    folders = recipe.data.folders
    same_word = [f.further for f in folders if f.text == word or (f.text is None and len(folders) == 1)]
    of_model = recipe.model.model_dump(include=set(Bottleneck._fields), exclude_none=True)
    return (same_word[0] if same_word else {}) | of_model | dict(own)


def resolve_bottleneck(word: str, chosen: Mapping[str, Any], depth: int) -> Bottleneck:
    """The `chosen` values, and for the rest the supplement's, for a CLIP of `depth` blocks."""
    usual = _PUBLISHED.get(word.strip().lower(), _DEFAULT)
    beta, sigma, layer = usual._replace(layer=min(usual.layer * depth // 12, depth - 2))._replace(**chosen)
    if layer > depth - 2:
        raise UserError(f"model.layer is {layer}, but with this CLIP it must be at most {depth - 2}.")
    return Bottleneck(float(beta), float(sigma), int(layer))


def remark_on(word: str, used: Bottleneck, is_chosen: bool) -> str | None:
    """Why a score with these settings may not be zero-shot."""
    values = "β {:g}, σ {:g} and ℓ {}".format(*used)
    if is_chosen:
        return f"M2IB used the chosen {values}. If tuned on this data, it is not strictly zero-shot."
    if word.strip().lower() in _PUBLISHED:
        return (
            f"M2IB used the supplement's {values}, which its authors tuned for {word!r}. "
            "On their data set for that word, a score is not strictly zero-shot."
        )
    return None
