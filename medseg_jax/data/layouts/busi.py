"""BUSI as its publisher ships it: a folder per diagnosis, with each image's masks beside it."""

import collections
import re

from etils import epath

from medseg_jax.data.case import Case
from medseg_jax.data.lookup import child, images_in
from medseg_jax.data.options import Options

DIAGNOSES = ("benign", "malignant", "normal")
WORD = "tumor"


def read_busi(root: epath.Path, options: Options) -> list[Case]:
    """Cases named as medvlsm names them: `benign (12).png` is `12_benign`."""
    root = child(root, "Dataset_BUSI_with_GT") or root
    cases = []
    for diagnosis in DIAGNOSES:
        images, masks = {}, collections.defaultdict(list)
        for path in images_in(child(root, diagnosis)):
            if match := re.fullmatch(rf"{diagnosis} \((\d+)\)(_mask(_\d+)?)?", path.stem, re.I):
                if match[2]:
                    masks[match[1]].append(path)
                else:
                    images[match[1]] = path
        for number, image in images.items():
            if own := tuple(masks.pop(number, ())):
                cases.append(Case(f"{number}_{diagnosis}", image, own, (WORD,), label=options.label))
            else:
                options.problems.report(f"{image} has no mask. Restore {image.stem}_mask.png beside it.")
        for orphans in masks.values():
            options.problems.remark(f"{orphans[0]} has no image beside it, so it is left out.")
    return cases
