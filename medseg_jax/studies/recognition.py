"""Which of the papers' data sets a folder holds, going by the names that their publishers gave the files."""

import re
from collections.abc import Sequence

from medseg_jax.data.case import Case

_XRAY = r"(covid_\d+|sub-S\d+_ses-.*)"
# Each matches "<the mask's folder>/<the mask's stem>|<the label>|<the image's stem>".
_PATTERNS = {
    "busi": r".*\|(\d+_(benign|malignant|normal)|(benign|malignant|normal) \(\d+\))",
    "kvasir-seg": r".*\|c[jk][a-z0-9]{23}",
    "isic": r".*\|ISIC_\d{7}",
    # These two share images, and COVID-QU-Ex has infection masks too, which neither paper uses.
    "covid-qu-ex": r"lung masks/.*",
    "qata-cov19": rf"(labelcol/|[^/]*/mask_).*\|{_XRAY}",
    "chest-ct": r".*\|#0000ff\|(ID\d{23}_)?\d+",
}


def recognise(cases: Sequence[Case]) -> str | None:
    def matches(pattern: str, case: Case) -> bool:
        mask = f"{case.masks[0].parent.name}/{case.masks[0].stem}" if case.masks else "/"
        return bool(re.fullmatch(pattern, f"{mask}|{case.label}|{case.image.stem}", re.I))

    return next(
        (name for name, pattern in _PATTERNS.items() if all(matches(pattern, c) for c in cases)), None
    )
