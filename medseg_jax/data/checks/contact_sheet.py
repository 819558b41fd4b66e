"""Many small images on one sheet, each with two lines below it."""

from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

TILE = 192
_COLUMNS, _CAPTION, _GAP, _CHARACTERS = 8, 32, 6, 80


def draw_sheet(tiles: Sequence[tuple[Image.Image, str]]) -> Image.Image:
    width, height, font = TILE + _GAP, TILE + _CAPTION + _GAP, ImageFont.load_default(11)
    sheet = Image.new(
        "RGB", (min(len(tiles), _COLUMNS) * width, -(-len(tiles) // _COLUMNS) * height), "white"
    )
    for index, (image, caption) in enumerate(tiles):
        cell = Image.new("RGB", (TILE, TILE + _CAPTION), "white")
        cell.paste(image, ((TILE - image.width) // 2, TILE - image.height))
        lines = "\n".join(line[:_CHARACTERS] for line in caption.splitlines())
        ImageDraw.Draw(cell).multiline_text((0, TILE + 2), lines, "black", font)
        row, column = divmod(index, _COLUMNS)
        sheet.paste(cell, (column * width + _GAP // 2, row * height + _GAP // 2))
    return sheet
