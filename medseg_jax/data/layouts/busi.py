"""BUSI as its publisher ships it: a folder per diagnosis, with each image's masks beside it."""

import collections
import re

from etils import epath

from medseg_jax.data.case import Case
from medseg_jax.data.images import is_image
from medseg_jax.data.layouts.options import Options
from medseg_jax.data.lookup import child, children
from medseg_jax.errors import UserError

DIAGNOSES = ("benign", "malignant", "normal")


def read_busi(root: epath.Path, options: Options) -> list[Case]:
    """Cases without prompts, named as medvlsm names them: `benign (12).png` is `12_benign`."""
    root = child(root, "Dataset_BUSI_with_GT") or root
    cases = []
    for diagnosis in DIAGNOSES:
        images, masks = {}, collections.defaultdict(list)
        for path in filter(is_image, children(child(root, diagnosis))):
            if match := re.fullmatch(rf"{diagnosis} \((\d+)\)(_mask(_\d+)?)?", path.stem, re.I):
                if match[2]:
                    masks[match[1]].append(path)
                else:
                    images[match[1]] = path
        for number, image in images.items():
            if not masks[number]:
                raise UserError(f"{image} has no mask. Restore {image.stem}_mask.png beside it.")
            cases.append(Case(f"{number}_{diagnosis}", image, tuple(masks[number]), label=options.label))
    return cases
