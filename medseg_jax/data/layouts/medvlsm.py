"""The medvlsm layout (Poudel et al., 2024): prompts and splits in `anns/`, for BUSI and Kvasir-SEG."""

import json

from etils import epath

from medseg_jax.data.case import Case
from medseg_jax.data.layouts.busi import DIAGNOSES, WORD, read_busi
from medseg_jax.data.lookup import ImageFinder, child, split_children
from medseg_jax.data.options import Options
from medseg_jax.errors import UserError


def read_medvlsm(root: epath.Path, options: Options) -> list[Case] | None:
    if (annotations := child(root, "anns")) is None:
        return None
    published = {case.name: case for case in read_busi(root, options)}
    finder, images, masks = ImageFinder(), child(root, "images"), child(root, "masks")

    def to_case(entry: dict, split: str, file: epath.Path) -> Case:
        name = epath.Path(entry["img_name"]).stem
        # Part A is the prompt without its place.
        levels = {"full": "p6", "part_a": "p4" if name.endswith(DIAGNOSES) else "p5", "word": "p1"}
        key = levels.get(options.level, options.level)
        if key not in entry["prompts"]:
            raise UserError(f"{file} has no prompt {key} for {name}. Choose another data.prompts.")
        # BUSI's shortest prompt says whether there is a tumor, which a word must not.
        wordings = WORD if options.level == "word" and name.endswith(DIAGNOSES) else entry["prompts"][key]
        prompts = tuple(wordings) if isinstance(wordings, list) else (wordings,)
        if not all(isinstance(prompt, str) for prompt in prompts):
            raise UserError(f"{file}: the prompt {key} of {name} is not text. Write it in words.")
        if name in published:
            return published[name].but(prompts=prompts, split=split)
        image, mask = finder.find(entry["img_name"], images), finder.find(entry["mask_name"], masks)
        if image is None or mask is None:
            raise UserError(f"{file} lists {name}, whose {'mask' if image else 'image'} is not in {root}.")
        return Case(name, image, (mask,), prompts, split, label=options.label)

    cases = []
    for split, file in split_children(annotations, ".json"):
        try:
            for entry in json.loads(file.read_bytes()):
                with options.problems.skipping():
                    cases.append(to_case(entry, split, file))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise UserError(f"{file} is not a list of medvlsm annotations ({error!r}).") from error
    return cases
