import jax
import numpy as np
import pytest
from scipy import ndimage

from medseg_jax import Batch
from medseg_jax.config.settings import AugmentSettings
from medseg_jax.data.augmentation import from_settings

KEY = jax.random.key(0)


def augmented(batch, **settings):
    (change,) = from_settings(AugmentSettings(**settings)).values()
    return jax.device_get(jax.jit(change)(KEY, batch))


def bars(count=32):
    """A level bar right of the centre, in the image, the mask and a coarser map."""
    mask = np.zeros((count, 64, 64), np.uint8)
    mask[:, 28:36, 32:48] = 1
    return Batch(np.stack([200 * mask] * 3, -1), mask, maps={"coarse": np.float32(mask[:, ::2, ::2])})


def centres(planes):
    return np.array([ndimage.center_of_mass(np.float32(plane)) for plane in planes]) + 0.5


@pytest.mark.parametrize(
    "settings", [{"rotation": 40}, {"scale": 0.3}, {"translation": 0.1}, {"flip_horizontal": 0.5}]
)
def test_the_mask_and_the_maps_move_with_the_image(settings):
    batch = augmented(bars(), **settings)
    moved = (batch.image != bars().image).any((1, 2, 3))
    assert 8 <= moved.sum() <= 24
    np.testing.assert_array_equal(batch.mask, batch.image[..., 0] > 100)
    np.testing.assert_allclose(2 * centres(batch.maps["coarse"]), centres(batch.image[..., 0]), atol=0.2)


def test_a_rotation_is_scipys_and_spans_its_limit():
    images = augmented(bars(), rotation=40, affine_probability=1).image[..., 0]
    down, right = (centres(images) - 32).T
    angles = np.degrees(np.arctan2(-down, right))
    assert -40.5 < angles.min() < -30 and 30 < angles.max() < 40.5
    expected = ndimage.rotate(np.float32(bars().image[0, ..., 0]), angles[0], reshape=False, order=1)
    assert np.abs(images[0] - expected).max() < 5


def test_flips_go_along_their_own_axis():
    batch = Batch(np.arange(24).reshape(1, 2, 4, 3), np.zeros((1, 2, 4)))
    np.testing.assert_array_equal(augmented(batch, flip_vertical=1).image, batch.image[:, ::-1])
    np.testing.assert_array_equal(augmented(batch, flip_horizontal=1).image, batch.image[:, :, ::-1])


@pytest.mark.parametrize("name", ["brightness", "contrast", "gamma", "noise"])
def test_intensity_changes_keep_the_range_the_mask_and_grey(name):
    batch = augmented(bars(), **{name: 0.3}, intensity_probability=1)
    assert (
        len(np.unique(batch.image[:, 30, 40, 0])) > 16 and 0 <= batch.image.min() <= batch.image.max() <= 255
    )
    assert (batch.image == batch.image[..., :1]).all() and (batch.mask == bars().mask).all()
