"""`medseg data check`."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath
from PIL import Image

from medseg_jax.config.recipes import data_settings
from medseg_jax.config.settings import Folder
from medseg_jax.data.case import Case, Sample, shared_patients
from medseg_jax.data.checks.contact_sheet import TILE, draw_sheet
from medseg_jax.data.checks.duplicates import Pair, Signature, find_duplicates, signature_of
from medseg_jax.data.formats.mask_layers import read_layer
from medseg_jax.data.formats.masks import select
from medseg_jax.data.formats.split_names import SPLITS, UNSPLIT
from medseg_jax.data.layouts import DataSet, read_data_set
from medseg_jax.data.overlays import draw_overlay, thumbnail
from medseg_jax.data.problems import Problems
from medseg_jax.data.samples import map_samples, picture_of
from medseg_jax.data.scales import with_scale
from medseg_jax.errors import UserError
from medseg_jax.runtime.console import track
from medseg_jax.runtime.threads import attempt, in_threads
from medseg_jax.storage import cache
from medseg_jax.storage.files import PathLike, absolute
from medseg_jax.storage.hashes import fingerprint
from medseg_jax.storage.seals import Origin, remove_result, require_replaceable, write_png

_SHOWN_IMAGES, _SHOWN_PAIRS = 48, 48


class _Finding(NamedTuple):
    problems: Sequence[str] = ()
    empty: bool = False
    signature: Signature | None = None
    tile: Image.Image | None = None


def check_data(source: str, out: PathLike | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Counts and every problem. The sheets go to `out`, or else to the cache."""
    settings, problems, root = data_settings(overrides), Problems(collect=True), absolute(source)
    if not root.exists():
        raise UserError(f"The data folder {root} does not exist.")
    data = DataSet("unknown", [])
    with problems.skipping():
        data = read_data_set(Folder(path=source), settings, problems)
    cases, origin = with_scale(data.cases), Origin.of("data check", str(root))
    folder = cache.claim(f"sheets-{fingerprint(str(root))}") if out is None else absolute(out)
    files = {name: folder / f"{name}.png" for name in ("contact_sheet", "duplicates_sheet")}
    for path in files.values():
        require_replaceable(path, origin)

    findings = _inspect_all(cases, problems)
    signatures = {i: finding.signature for i, finding in enumerate(findings) if finding.signature}
    # Images without a split are trained on.
    members = [[i for i in signatures if (cases[i].split or "train") == split] for split in SPLITS]
    pairs = find_duplicates(signatures, members)
    found = [*problems.found, *(problem for finding in findings for problem in finding.problems)]
    if cases and all(finding.empty for finding in findings):
        found.append(f"Every mask of {root} is empty. Check the masks, and data.label.")
    found += [*_missing_prompts(cases), *shared_patients(cases), *(_describe(pair, cases) for pair in pairs)]

    tiles = {
        "contact_sheet": [(f.tile, _caption(c)) for c, f in zip(cases, findings, strict=True) if f.tile],
        "duplicates_sheet": list(
            in_threads(_plain_tile, [cases[i] for p in pairs[:_SHOWN_PAIRS] for i in p[:2]])
        ),
    }
    for name, path in files.items():
        if tiles[name]:
            write_png(path, draw_sheet(tiles[name]), origin)
        else:
            remove_result(path, origin)  # An earlier check's would mislead.
    counts = collections.Counter(case.split or UNSPLIT for case in cases)
    return {
        "layout": data.layout,
        "images": len(cases),
        "splits": {name: counts[name] for name in (*SPLITS, UNSPLIT) if counts[name]},
        "empty_masks": sum(finding.empty for finding in findings),
        "volumes": len({case.image for case in cases if case.slice is not None}),
        "patients": len({case.patient for case in cases if case.patient}),
        "with_prompts": sum(bool(case.prompts) for case in cases),
        "distinct_prompts": len({case.prompts for case in cases if case.prompts}),
        "problems": list(dict.fromkeys(found)),
        "duplicates": [
            {"first": _identify(cases[p.first]), "second": _identify(cases[p.second])}
            | {"identical": p.identical, "similarity": p.similarity}
            for p in pairs
        ],
        **{name: str(path) if tiles[name] else None for name, path in files.items()},
    }


def as_text(result: Mapping[str, Any]) -> str:
    splits = ", ".join(f"{count} {name}" for name, count in result["splits"].items())
    facts = {
        "Layout": result["layout"],
        "Images": f"{result['images']} ({splits})" if splits else 0,
        "Volumes": result["volumes"] or None,
        "Patients": result["patients"] or None,
        "Empty masks": result["empty_masks"],
        "Prompts": f"{result['with_prompts']} ({result['distinct_prompts']} distinct)"
        if result["with_prompts"]
        else "none. Give them in a table, or one for all with --set data.text=...",
        "Contact sheet": result["contact_sheet"],
        "Duplicates, side by side": result["duplicates_sheet"],
        "Problems": len(result["problems"]) or "none",
    }
    lines = [f"{name}: {value}" for name, value in facts.items() if value is not None]
    return "\n".join([*lines, *(f"- {problem}" for problem in result["problems"])])


def _inspect_all(cases: Sequence[Case], problems: Problems) -> list[_Finding]:
    shown = set(map(id, cases[:: len(cases) // _SHOWN_IMAGES + 1]))
    # A volume is compared by its middle slice.
    last = {case.image: case.slice for case in cases if case.slice is not None}

    def inspect(case: Case, read: Callable[[], Sample]) -> _Finding:
        if isinstance(sample := attempt(read), UserError):
            return _inspect_apart(case, sample)
        image, compared = sample.picture.image, case.slice is None or case.slice == last[case.image] // 2
        tile = draw_overlay(thumbnail(image, TILE), sample.truth) if id(case) in shown else None
        return _Finding((), not sample.truth.any(), signature_of(image) if compared else None, tile)

    return list(track(map_samples(inspect, cases, problems), len(cases), "Checking"))


def _inspect_apart(case: Case, first: UserError) -> _Finding:
    """One bad file must hide neither another, nor that its image is a duplicate."""
    if case.slice is not None:
        return _Finding([str(first)])

    def read_mask(path: epath.Path) -> object:
        return attempt(lambda: select(read_layer(path), case.label, case.ignore))

    picture = attempt(lambda: picture_of(case))
    outcomes = [first, picture, *map(read_mask, case.masks)]
    signature = None if isinstance(picture, UserError) else signature_of(picture.image)
    return _Finding([str(each) for each in outcomes if isinstance(each, UserError)], signature=signature)


def _missing_prompts(cases: Sequence[Case]) -> list[str]:
    """Data without any prompt is not at fault: it takes one word for all."""
    lacking = [case for case in cases if not case.prompts] if any(case.prompts for case in cases) else []
    return [f"{case.image} has no prompt. Put one in its row." for case in lacking]


def _describe(pair: Pair, cases: Sequence[Case]) -> str:
    first, second = (f"{cases[i].image} ({cases[i].split or 'train'})" for i in pair[:2])
    relation = "the same image" if pair.identical else f"near-identical ({pair.similarity:.2f})"
    return f"{first} and {second} are {relation}. Keep such duplicates in one split."


def _identify(case: Case) -> dict[str, str]:
    return {"name": case.name, "split": case.split or "train", "image": str(case.image)}


def _caption(case: Case) -> str:
    return f"{case.split or UNSPLIT}: {case.name}\n{case.prompt}"


def _plain_tile(case: Case) -> tuple[Image.Image, str]:
    return thumbnail(picture_of(case).image, TILE), _caption(case)
