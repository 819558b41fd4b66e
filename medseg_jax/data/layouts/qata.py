"""QaTa-COV19, with LViT's prompts in `prompt/`."""

import re

from etils import epath

from medseg_jax.data.case import SPLITS, Case
from medseg_jax.data.layouts.options import Options
from medseg_jax.data.lookup import ImageFinder, child
from medseg_jax.data.tables import TABLE_SUFFIXES, clean_text, read_table
from medseg_jax.errors import UserError


def read_qata(root: epath.Path, options: Options) -> list[Case]:
    finder, cases = ImageFinder(), []
    for split in SPLITS:
        folder = child(root, f"{split} set", split)
        images, masks = child(folder, "images"), child(folder, "ground-truths", "gts")
        if images is None or masks is None:
            continue
        table = child(child(root, "prompt"), *(split + suffix for suffix in TABLE_SUFFIXES))
        if table is None:
            raise UserError(f"{folder} has no prompts. Put their table at {root / 'prompt' / split}.csv.")
        options.require_level(root, "full", "part_a", "word")

        for row in read_table(table):
            # The table names the mask.
            name = re.sub("^mask_", "", row.cells["image"], flags=re.I)
            image, mask = finder.find(name, images), finder.find(f"mask_{name}", masks)
            if image is None or mask is None:
                raise UserError(f"{row.where}: {name} is not in {masks if image else images}.")
            text = clean_text(row.cells.get("text", ""))
            text = {"full": text, "part_a": ",".join(text.split(",")[:2]), "word": "infection"}[options.level]
            prompts, patient = (text,) if text else (), re.match(r"sub-[^_]+", image.name)
            cases.append(
                Case(image.stem, image, (mask,), prompts, split, patient and patient[0], options.label)
            )
    return cases
