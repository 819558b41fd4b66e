"""A user's own table of images, masks and prompts."""

from etils import epath

from medseg_jax.data.case import Case
from medseg_jax.data.formats.images import stem_of
from medseg_jax.data.formats.split_names import SPLIT_NAMES
from medseg_jax.data.formats.tables import NoHeaderError, NotATableError, TableRow, is_table, read_table
from medseg_jax.data.layouts.folders import IMAGE_FOLDERS, MASK_FOLDERS, masks_of, remark_on_unused
from medseg_jax.data.lookup import ImageFinder, child, children
from medseg_jax.data.options import Options
from medseg_jax.errors import UserError


def read_table_of_cases(root: epath.Path, options: Options) -> list[Case] | None:
    """`root` is the table, or the folder that holds it."""
    if root.is_file() and not is_table(root):
        raise UserError(f"{root} is neither a folder nor a table (CSV, TSV, XLSX or JSON).")
    rows = read_table(root, options.problems) if root.is_file() else _only_table(root, options)
    if rows is None:
        return None
    options.require_level(root, "full", "word")
    folder = root.parent if root.is_file() else root
    finder, images, masks = ImageFinder(), child(folder, *IMAGE_FOLDERS), child(folder, *MASK_FOLDERS)

    def locate(row: TableRow, column: str, usual_folder: epath.Path | None) -> epath.Path:
        if path := finder.find(row.cells[column], usual_folder, folder):
            return path
        raise UserError(
            f"{row.where}: the {column} {row.cells[column]!r} is not in {usual_folder or folder}."
        )

    cases = []
    for row in rows:
        with options.problems.skipping():
            image = locate(row, "image", images)
            own = (locate(row, "mask", masks),) if "mask" in row.cells else masks_of(image, masks, finder)
            if image in own:
                raise UserError(f"{row.where}: the image and the mask are the same file, {image}.")
            cases.append(
                Case(stem_of(image), image, own, row.prompts, _split(row), row.patient, options.label)
            )
    if root.is_dir():
        remark_on_unused(images, cases, "has no usable row in the table", options)
    return cases


def _only_table(root: epath.Path, options: Options) -> list[TableRow] | None:
    """Tables without an image column are passed over, unless no other has one."""
    tables, refusals = {}, []
    for path in filter(is_table, children(root)):
        try:
            tables[path.name] = read_table(path, options.problems)
        except NoHeaderError as refusal:
            # ISIC ships tables of diagnoses.
            if not isinstance(refusal, NotATableError) and not path.name.startswith(("ISIC", "ISBI")):
                refusals.append(refusal)
    if len(tables) > 1:
        raise UserError(f"{root} holds several tables ({', '.join(tables)}). Give `data` the one to use.")
    if refusals and not tables:
        raise UserError(f"{refusals[0]} If it has nothing to do with prompts or splits, move it out.")
    return next(iter(tables.values()), None)


def _split(row: TableRow) -> str | None:
    if "split" not in row.cells:  # A path such as test/images/a.png says it too.
        folders = row.cells["image"].lower().replace("\\", "/").split("/")[:-1]
        return next((SPLIT_NAMES[name] for name in reversed(folders[-3:]) if name in SPLIT_NAMES), None)
    if (split := SPLIT_NAMES.get(row.cells["split"].lower())) is None:
        raise UserError(f"{row.where}: the split is {row.cells['split']!r}. Write train, val or test.")
    return split
