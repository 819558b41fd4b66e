"""What the cases of every layout get from their files: further masks, maps, slices and patients."""

import os

from etils import epath

from medseg_jax.data.case import Case
from medseg_jax.data.formats.images import is_dicom, is_volume
from medseg_jax.data.layouts.folders import MAP_FOLDER, attribution_of
from medseg_jax.data.lookup import ImageFinder
from medseg_jax.data.options import Options
from medseg_jax.data.patients import Patient
from medseg_jax.data.samples import in_slices
from medseg_jax.runtime.threads import in_threads


def complete(cases: list[Case], root: epath.Path, options: Options) -> list[Case]:
    cases = _with_maps(_merged(cases, options), options)
    return in_slices(with_patients(cases, root), options.problems)


def _merged(cases: list[Case], options: Options) -> list[Case]:
    """Rows that ask the same of one image are one case, with the union of their masks or labels."""
    merged: dict[tuple, Case] = {}
    for case in cases:
        first = merged.setdefault(key := (str(case.image), case.prompts, case.split), case)
        if first is case:
            continue
        if first.label == case.label:
            merged[key] = first.but(masks=tuple(dict.fromkeys(first.masks + case.masks)))
        elif first.masks == case.masks:
            labels = ",".join(filter(None, (first.label, case.label))).split(",")
            merged[key] = first.but(label=",".join(dict.fromkeys(labels)))
        else:
            options.problems.report(
                f"{case.image} has one prompt for different labels of {first.masks[0]} and {case.masks[0]}. "
                "Give each row its own prompt."
            )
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
    return [
        case.but(attribution=found, window=options.window) if found or options.window else case
        for case, found in zip(cases, maps, strict=True)
    ]


def with_patients(cases: list[Case], root: epath.Path) -> list[Case]:
    """Each patient becomes a `Patient`, under the first of their names."""
    in_dicom = _dicom_patients([c.image for c in cases if not (c.patient or c.source)], root)
    first: dict[Patient, Patient] = {}
    patients = (Patient(case.patient) if case.patient else in_dicom.get(case.image) for case in cases)
    return [
        case.but(patient=first.setdefault(patient, patient)) if patient else case
        for case, patient in zip(cases, patients, strict=True)
    ]


def _dicom_patients(images: list[epath.Path], root: epath.Path) -> dict[epath.Path, Patient]:
    """A patient is named after their first file. Even a hash of a short ID would give the ID away."""
    paths = sorted(set(filter(is_dicom, images)), key=str)
    if not paths:
        return {}
    from medseg_jax.data.formats.dicom import patient_id

    names: dict[bytes, str] = {}
    return {
        path: Patient(
            names.setdefault(found, f"the patient of {os.fspath(path).removeprefix(f'{root}/')}"),
            found.decode("latin-1"),
        )
        for path, found in zip(paths, in_threads(patient_id, paths), strict=True)
        if found
    }
