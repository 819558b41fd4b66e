"""A user's own data: a table of cases, or just the folders `images/` and `masks/`."""

from etils import epath

from medseg_jax.data.case import Case
from medseg_jax.data.images import is_image
from medseg_jax.data.lookup import ImageFinder, child, children
from medseg_jax.data.tables import NoHeaderError, Row, clean_text, is_table, read_table
from medseg_jax.errors import UserError

_IMAGE_FOLDERS = ("images", "image", "img", "imgs")
_MASK_FOLDERS = ("masks", "mask", "labels", "label")
_MASK_STEMS = ("{}", "{}_mask", "mask_{}", "{}_segmentation")
_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def read_table_of_cases(root: epath.Path, level: str) -> list[Case] | None:
    """`root` is the table, or the folder that holds it."""
    rows = read_table(root) if root.is_file() else _only_table(root)
    if rows is None:
        return None
    _require_full_prompts(root, level)
    folder = root.parent if root.is_file() else root
    finder, images, masks = ImageFinder(), child(folder, *_IMAGE_FOLDERS), child(folder, *_MASK_FOLDERS)

    def locate(row: Row, column: str, usual_folder: epath.Path | None) -> epath.Path:
        if path := finder.find(row.cells[column], usual_folder, folder):
            return path
        raise UserError(
            f"{row.where}: the {column} {row.cells[column]!r} is not in {usual_folder or folder}."
        )

    cases = []
    for row in rows:
        image = locate(row, "image", images)
        mask = locate(row, "mask", masks) if "mask" in row.cells else _mask_of(image, masks, finder)
        if mask == image:
            raise UserError(f"{row.where}: the image and the mask are the same file, {image}.")
        text, patient = clean_text(row.cells.get("text", "")), row.cells.get("patient", "").casefold()
        cases.append(Case(image.stem, image, (mask,), (text,) if text else (), _split(row), patient or None))
    return cases


def read_paired_folders(root: epath.Path, level: str) -> list[Case]:
    finder, images, masks = ImageFinder(), child(root, *_IMAGE_FOLDERS), child(root, *_MASK_FOLDERS)
    paths = filter(is_image, children(images))
    return [Case(image.stem, image, (_mask_of(image, masks, finder),)) for image in paths]


def _only_table(root: epath.Path) -> list[Row] | None:
    """Tables without an image column are passed over, unless no other has one."""
    tables, refusals = {}, []
    for path in filter(is_table, children(root)):
        try:
            tables[path.name] = read_table(path)
        except NoHeaderError as refusal:
            refusals.append(refusal)
    if len(tables) > 1:
        raise UserError(f"{root} holds several tables ({', '.join(tables)}). Give --data the one to use.")
    if refusals and not tables:
        raise UserError(f"{refusals[0]} If it has nothing to do with prompts or splits, move it out.")
    return next(iter(tables.values()), None)


def _require_full_prompts(root: epath.Path, level: str) -> None:
    if level != "full":
        raise UserError(f"The prompts of {root} have no levels. Set data.prompts to full.")


def _mask_of(image: epath.Path, masks: epath.Path | None, finder: ImageFinder) -> epath.Path:
    found = list(filter(None, (finder.find(stem.format(image.stem), masks) for stem in _MASK_STEMS)))
    if len(found) > 1:
        raise UserError(f"The mask of {image} could be {found[0]} or {found[1]}. Name it in a table.")
    if not found:
        raise UserError(f"{image} has no mask of the same name in {masks or 'masks/'}.")
    return found[0]


def _split(row: Row) -> str | None:
    if "split" not in row.cells:
        return None
    if (split := _SPLIT_NAMES.get(row.cells["split"].lower())) is None:
        raise UserError(f"{row.where}: the split is {row.cells['split']!r}. Write train, val or test.")
    return split
