"""Cases decoded from their files or another source. A volume is decoded once for all its slices."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np
from etils import epath

from medseg_jax.data.case import Case, Sample
from medseg_jax.data.formats.images import DecodedImage, array_to_rgb, is_volume, read_content
from medseg_jax.data.formats.intensity import Window, as_hashed, naming, to_8_bits
from medseg_jax.data.formats.labels import parse_labels
from medseg_jax.data.formats.mask_layers import Layer, layer_of_numbers, read_layer
from medseg_jax.data.formats.masks import Labels, Mask, select, union
from medseg_jax.data.formats.pictures import read_image, read_picture
from medseg_jax.data.label_rules import label_problems
from medseg_jax.data.problems import Problems
from medseg_jax.errors import UserError
from medseg_jax.runtime.threads import attempt, in_threads, once
from medseg_jax.storage.hashes import fingerprint

T = TypeVar("T")


def in_slices(cases: Sequence[Case], problems: Problems) -> list[Case]:
    """With each volume replaced by a case per slice."""
    paths = list({case.image: None for case in cases if is_volume(case.image)})
    if not paths:
        return list(cases)
    from medseg_jax.data.formats.nifti import read_geometry

    found = in_threads(lambda path: attempt(functools.partial(read_geometry, path)), paths)
    geometries, sliced = dict(zip(paths, found, strict=True)), []
    for case in cases:
        if (geometry := geometries.get(case.image)) is None:
            sliced.append(case)
        elif isinstance(geometry, UserError):
            problems.report(str(geometry))
        else:
            sliced += [case.but(name=f"{case.name}#{i}", slice=i) for i in range(geometry.shape[0])]
    return sliced


def map_samples(
    function: Callable[[Case, Callable[[], Sample]], T],
    cases: Sequence[Case],
    problems: Problems | None = None,
) -> Iterator[T]:
    """`function` of each case and of a call that decodes it, in threads and in order.

    The cases are of one data set. After the last, it reports labels that do not agree between their files.
    """

    def apply(pair: tuple[Case, Callable[[], Sample]]) -> tuple[T, list[tuple[Labels | None, str]]]:
        (case, read), noted = pair, []

        def read_and_note() -> Sample:
            sample = read()
            noted.append((sample.labels, case.prompt))
            return sample

        return function(case, read_and_note), noted

    seen = []
    for result, noted in in_threads(apply, readers_of(cases)):
        seen += noted
        yield result
    for problem in label_problems(seen):
        (problems or Problems()).report(problem)


def picture_of(case: Case) -> DecodedImage:
    if case.source:
        return case.source.read(case).picture
    if case.slice is None:
        return read_picture(case.image, case.window)
    return _read_slices(case.image, (), None, None, case.window)(case.slice).picture


def digests_of(cases: Sequence[Case]) -> list[tuple[str, str]]:
    """For each case, a hash of its image's file, and one of all else that shapes its pixels and truth."""
    files = (p for c in cases if not c.source for p in (c.image, *c.masks, c.attribution) if p is not None)
    paths = list(dict.fromkeys(files))
    digest = dict(zip(paths, in_threads(lambda path: fingerprint(read_content(path)), paths), strict=True))

    def of_files(case: Case) -> tuple[str, str]:
        truth = (
            [digest[path] for path in case.masks],
            case.label,
            case.attribution and digest[case.attribution],
        )
        view = [each for each in (case.slice, as_hashed(case.window)) if each is not None]
        ignored = [("ignore", case.ignore)] if parse_labels(case.ignore, "data.ignore") else []
        return digest[case.image], fingerprint(*truth, *view, *ignored)

    return [case.source.digests if case.source else of_files(case) for case in cases]


def require_size(mask: epath.Path, found: Sequence[int], image: epath.Path, wanted: Sequence[int]) -> None:
    """`found` and `wanted` are the shapes of their arrays."""
    if tuple(found) != tuple(wanted):
        sizes = [" × ".join(map(str, reversed(shape))) for shape in (found, wanted)]
        raise UserError(
            f"{mask} is {sizes[0]} pixels, but its image {image} is {sizes[1]}. "
            "Save both at one size and orientation."
        )


def mask_of(case: Case, picture: DecodedImage, layer: Layer) -> Mask:
    """The truth in a `layer` that must lie on the case's flat image."""
    require_size(layer.path, layer.values.shape, case.image, picture.image.size[::-1])
    mask = select(layer, case.label, case.ignore)
    if picture.turned and not layer.turned and mask.truth.any():
        raise UserError(
            f"{case.image} is turned by its EXIF orientation and {layer.path} is not, so it may have been "
            "drawn either way. If on the image as viewers show it, save the image so (ImageMagick's "
            "mogrify -auto-orient). If on the stored pixels, remove the tag (exiftool -Orientation=)."
        )
    return mask


def readers_of(cases: Sequence[Case]) -> Iterator[tuple[Case, Callable[[], Sample]]]:
    """A volume is freed when the last reader of its slices is."""
    for files, group in itertools.groupby(cases, lambda c: (c.image, c.masks, c.label, c.ignore, c.window)):
        volume = once(functools.partial(_read_slices, *files))
        for case in group:
            yield case, functools.partial(_read, case, volume)


def _read(case: Case, volume: Callable[[], Callable[[int], Sample]]) -> Sample:
    if case.source:
        return case.source.read(case)
    if case.slice is not None:
        return volume()(case.slice)
    picture = read_picture(case.image, case.window)
    masks = [mask_of(case, picture, read_layer(path)) for path in case.masks]
    truth, ignored, labels = union(masks, picture.image.size[::-1])
    return Sample(picture, truth, case.attribution and read_image(case.attribution), ignored, labels)


def _read_slices(
    image: epath.Path,
    masks: Sequence[epath.Path],
    label: str | None,
    ignore: str | None,
    window: Window | None,
) -> Callable[[int], Sample]:
    from medseg_jax.data.formats.nifti import read_volume

    values, geometry = read_volume(image)
    with naming(image):
        grey, deep, parts = to_8_bits(values, window), values.dtype != np.uint8, []
    for path in masks:
        if not is_volume(path):
            raise UserError(f"{image} is a volume, so its mask {path} must be NIfTI too.")
        values, own = read_volume(path, geometry)
        require_size(path, values.shape, image, grey.shape)
        if not own.coincides_with(geometry):
            raise UserError(
                f"{path} lies elsewhere in space than its image {image}. Save it with the image's affine."
            )
        parts.append(select(layer_of_numbers(values, path), label, ignore))
    (truth, ignored, labels), spacing = union(parts, grey.shape), geometry.spacing

    def sample(index: int) -> Sample:
        picture = DecodedImage(array_to_rgb(grey[index]), spacing, deep)
        left_out = ignored[index].copy() if ignored is not None and ignored[index].any() else None
        return Sample(picture, truth[index].copy(), None, left_out, labels)

    return sample
