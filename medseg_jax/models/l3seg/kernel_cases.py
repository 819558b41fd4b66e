"""L³Seg's layers at a recipe's sizes, for the kernels' trials."""

from l3seg_jax import L3SegConfig, SwinConfig
from l3seg_jax.window_attention import windows_of
from medseg_jax.runtime.kernels.cases import KernelCases, L3Case, ShiftedWindowsCase, images_to_try

# The shortest length that prompts are padded to.
PLANNED_TOKENS = 32


def kernel_cases(config: L3SegConfig, images: int, image_size: int) -> KernelCases:
    """Each stage's attention, and its projections of each shape."""
    vision, images = config.vision, images_to_try(images, image_size)
    trains, layers, attentions = config.projection == "dense", [], []
    if isinstance(vision, SwinConfig):
        for stage, heads in enumerate(vision.heads):
            side, width = -(-image_size // (vision.patch << stage)), vision.width << stage
            hidden, windows = int(vision.mlp_ratio * width), windows_of(vision, stage, True, side, side)
            merging = [(2 * width, width)] if stage else []
            shapes = (width, width), (width, hidden), (hidden, width), *merging
            layers += [L3Case(images * side**2, *shape, config.rank) for shape in shapes]
            if stage and config.fusion:
                layers.append(L3Case(images * PLANNED_TOKENS, config.text.width, width, config.rank))
            attentions.append(ShiftedWindowsCase(images, windows, heads, width, vision.version == 2, trains))
    else:
        tokens = images * ((-(-image_size // vision.patch)) ** 2 + 1 + vision.registers)
        width, hidden = vision.width, vision.mlp_width
        layers = [
            L3Case(tokens, *shape, config.rank)
            for shape in ((width, width), (width, hidden), (hidden, width))
        ]
    return {"l3": layers if config.projection == "l3" else [], "window_attention": attentions}
