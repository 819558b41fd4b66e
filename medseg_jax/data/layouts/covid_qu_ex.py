"""COVID-QU-Ex chest X-rays: a folder per split and diagnosis, with lung and infection masks."""

from etils import epath

from medseg_jax.data.case import Case
from medseg_jax.data.layouts.folders import pair_up
from medseg_jax.data.lookup import child, split_children
from medseg_jax.data.options import Options
from medseg_jax.errors import UserError


def read_covid_qu_ex(root: epath.Path, options: Options) -> list[Case]:
    """`data.label` is `lung`, unless it is set to `infection`."""
    word, cases = (options.label or "lung").lower(), []
    while nested := child(root, f"{word} segmentation data"):
        root = nested
    for split, outer in split_children(root):
        for folder in (child(outer, name) for name in ("COVID-19", "Non-COVID", "Normal")):
            if child(folder, "lung masks") is None:
                continue
            if (masks := child(folder, f"{word} masks")) is None:
                raise UserError(f"{folder} has no {word} masks. Set data.label to lung or infection.")
            paired = pair_up(child(folder, "images"), masks, options)
            cases += [case.but(prompts=(word,), split=split, label=None) for case in paired]
    return cases
