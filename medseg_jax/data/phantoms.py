"""Drawn scans with three kinds of lesion each, of which the prompt names one."""

from collections.abc import Iterable

import numpy as np
from etils import epath
from jaxtyping import Bool, UInt8
from PIL import Image
from scipy import ndimage

from medseg_jax.storage.files import write_csv

SIZE = 128
KINDS = {
    "bright": ("the bright lesion", "a bright mass in the scan", "outline the bright nodule"),
    "dark": ("the dark lesion", "a dark cyst in the scan", "outline the dark nodule"),
    "ring": ("the ring lesion", "a ring enhancing mass in the scan", "outline the ring shaped nodule"),
}


def draw_phantom(
    rng: np.random.Generator, kinds: Iterable[str] = KINDS
) -> tuple[UInt8[np.ndarray, "h w"], dict[str, Bool[np.ndarray, "h w"]]]:
    """A speckled scan, and the mask of each kind of lesion in it."""
    rows, columns = np.mgrid[:SIZE, :SIZE] / SIZE
    scan = 0.45 + ndimage.gaussian_filter(rng.normal(size=(SIZE, SIZE)), 10) * 1.5
    masks = {}
    corners = rng.permutation([(0.27, 0.27), (0.27, 0.73), (0.73, 0.27), (0.73, 0.73)])
    for kind, corner in zip(kinds, corners, strict=False):
        row, column = corner + rng.uniform(-0.05, 0.05, 2)
        angle = np.arctan2(rows - row, columns - column) + rng.uniform(0, 2 * np.pi)
        outline = rng.uniform(0.11, 0.15) * (1 + 0.12 * np.cos(2 * angle) + 0.06 * np.sin(3 * angle))
        depth = np.hypot(rows - row, columns - column) / outline
        masks[kind] = depth < 1
        rim, core = {"bright": (0.8, 0.8), "dark": (0.12, 0.12), "ring": (0.85, 0.2)}[kind]
        scan = np.where(masks[kind], np.where(depth > 0.65, rim, core), scan)
    scan = ndimage.gaussian_filter(scan * rng.gamma(30, 1 / 30, scan.shape), 0.7)
    return (scan.clip(0, 1) * 255).astype(np.uint8), masks


def write_phantoms(folder: epath.Path, counts: dict[str, int], seed: int = 0) -> None:
    """A data set in the table layout, with `counts` scans per split."""
    rng, rows = np.random.default_rng(seed), []
    for subfolder in ("images", "masks"):
        (folder / subfolder).mkdir(parents=True, exist_ok=True)
    for split, count in counts.items():
        for index in range(count):
            scan, masks = draw_phantom(rng)
            kind, name = rng.choice(list(KINDS)), f"{split}_{index:03}.png"
            for subfolder, pixels in (("images", scan), ("masks", masks[kind])):
                with (folder / subfolder / name).open("wb") as file:
                    Image.fromarray(pixels).save(file, "PNG")
            rows.append((f"images/{name}", f"masks/{name}", rng.choice(KINDS[kind]), split))
    write_csv(folder / "prompts.csv", ("image", "mask", "text", "split"), rows)
