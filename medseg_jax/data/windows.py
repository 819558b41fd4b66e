"""Which window a trained model reads new images through."""

from medseg_jax.config.recipes import override
from medseg_jax.config.settings import Recipe
from medseg_jax.data.formats.intensity import UNDECIDED, Window


def with_shared_window(recipe: Recipe) -> Recipe:
    """A window that all the training folders had holds for other data too."""
    shared = window_for_new_images(recipe)
    is_new = shared is not UNDECIDED and shared != recipe.data.window
    return override(recipe, {"data.window": shared}) if is_new else recipe


def window_for_new_images(recipe: Recipe) -> Window | None:
    """As in training. A folder of pictures has no say, unless the window would change them."""
    windows = {folder.window or recipe.data.window for folder in recipe.data.folders} or {recipe.data.window}
    if len(windows) > 1 and "robust" not in windows:
        windows.discard(None)
    return windows.pop() if len(windows) == 1 else UNDECIDED
