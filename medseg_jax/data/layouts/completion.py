"""What the cases of every layout get from their files: further masks, maps, slices and patients."""

import os

from etils import epath

from medseg_jax.data.case import Case
from medseg_jax.data.formats.images import is_dicom, is_volume
from medseg_jax.data.layouts.folders import MAP_FOLDER, attribution_of
from medseg_jax.data.lookup import ImageFinder
from medseg_jax.data.options import Options
from medseg_jax.data.samples import in_slices
from medseg_jax.runtime.threads import in_threads


def complete(cases: list[Case], root: epath.Path, options: Options) -> list[Case]:
    cases = _with_maps(_merged(cases), options)
    return in_slices(_with_dicom_patients(cases, root), options.problems)


def _merged(cases: list[Case]) -> list[Case]:
    """Rows that ask the same of one image are one case, with the union of their masks."""
    merged: dict[tuple, Case] = {}
    for case in cases:
        first = merged.setdefault(key := (str(case.image), case.prompts, case.split), case)
        if first is not case:
            merged[key] = first.but(masks=tuple(dict.fromkeys(first.masks + case.masks)))
    return list(merged.values())


def _with_maps(cases: list[Case], options: Options) -> list[Case]:
    finder = ImageFinder()
    maps = [None if is_volume(case.image) else attribution_of(case.image, finder) for case in cases]
    with_maps = {case.image.parent for case, found in zip(cases, maps, strict=True) if found}
    for image in (case.image for case, found in zip(cases, maps, strict=True) if with_maps and not found):
        if image.parent in with_maps:
            options.problems.report(
                f"{image} has no map of the same name in {image.parent.parent / MAP_FOLDER}."
            )
    return [c.but(attribution=found, window=options.window) for c, found in zip(cases, maps, strict=True)]


def _with_dicom_patients(cases: list[Case], root: epath.Path) -> list[Case]:
    """A patient is named after their first file. Even a hash of a short ID would give the ID away."""
    paths = sorted({case.image for case in cases if not case.patient and is_dicom(case.image)}, key=str)
    if not paths:
        return cases
    from medseg_jax.data.formats.dicom import patient_id

    names: dict[bytes, str] = {}
    patients = {
        path: names.setdefault(found, f"the patient of {os.fspath(path).removeprefix(f'{root}/')}")
        for path, found in zip(paths, in_threads(patient_id, paths), strict=True)
        if found
    }
    return [case.but(patient=case.patient or patients.get(case.image)) for case in cases]
