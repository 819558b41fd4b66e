import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from transformers.models.sam.image_processing_pil_sam import SamImageProcessorPil

from medseg_jax import Batch
from medseg_jax.data.augmentation import flips_and_turns
from medseg_jax.data.preprocessing import IMAGENET
from medseg_jax.models.registry import load_recipe
from medseg_jax.models.vilmedsam.letterbox import Letterbox, box_in_square, clip_square
from medseg_jax.training.optimizer import make_optimizer, make_schedule
from tests.support import relative_error

sides = st.integers(20, 300)


def noise(height, width):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def normalised(arrays):
    return (arrays["image"] / 255 - IMAGENET["mean"]) / IMAGENET["std"] * arrays["valid"][..., None]


@given(sides, sides)
def test_images_reach_sam_as_its_own_processor_prepares_them(height, width):
    image = noise(height, width)
    processor = SamImageProcessorPil(size={"longest_edge": 128}, pad_size={"height": 128, "width": 128})
    expected = processor(image, return_tensors="np")["pixel_values"][0].transpose(1, 2, 0)
    assert relative_error(normalised(Letterbox(128, 16, False).inputs(image, None)), expected) < 1e-6


def test_the_authors_way_reverses_colours_and_normalises_the_padding():
    arrays = Letterbox(32, 16, True).inputs(Image.new("RGB", (64, 32), (255, 0, 0)), None)
    pixels = np.dstack([arrays["image"], arrays["valid"]])
    assert pixels[0, 0].tolist() == [0, 0, 255, 1] and pixels[-1, 0].tolist() == [0, 0, 0, 1]


@given(sides, sides)
def test_a_ready_made_map_is_resized_padded_and_sampled_without_antialiasing(height, width):
    view, given_map = Letterbox(128, 16, False), noise(height, width).convert("L")
    rows, columns = view.extent(height, width)
    padded = np.zeros((128, 128), np.float32)
    padded[:rows, :columns] = given_map.resize((columns, rows), Image.Resampling.BILINEAR)
    torch = pytest.importorskip("torch")
    expected = torch.nn.functional.interpolate(torch.tensor(padded)[None, None], 8, mode="bilinear")[0, 0]
    assert relative_error(view.inputs(noise(height, width), given_map)["given_map"], expected) < 1e-6


@pytest.mark.parametrize(("height", "width"), [(100, 300), (301, 140), (224, 224)])
def test_a_map_of_clips_square_lands_on_the_same_pixels_as_the_image(height, width):
    rows, columns = np.mgrid[:height, :width]
    blob = 255 * np.exp(-(((rows - 0.4 * height) / 15) ** 2) - ((columns - 0.6 * width) / 20) ** 2)
    image, view = Image.fromarray(blob.astype(np.uint8)).convert("RGB"), Letterbox(256, 16, False)
    through_clip = view.map_on_grid(
        clip_square(image)[..., 0], box_in_square(height, width, 224), height, width
    )
    assert relative_error(through_clip, view.inputs(image, image)["given_map"]) < 0.02

    restored = view.restore(view.target(blob > 100).astype(np.float32), height, width) > 0.5
    assert np.mean(restored != (blob > 100)) < 0.003


def test_flips_cover_all_eight_symmetries_and_move_every_array_alike():
    maps = np.broadcast_to(np.arange(4).reshape(2, 2), (200, 2, 2))
    images = maps.repeat(3, 1).repeat(3, 2)[..., None]
    turned = flips_and_turns(jax.random.key(0), Batch(images, images[..., 0] == 1, maps={"own": maps}))
    np.testing.assert_array_equal(turned.image[:, ::3, ::3, 0], turned.maps["own"])
    np.testing.assert_array_equal(turned.mask, turned.image[..., 0] == 1)
    assert len(np.unique(turned.maps["own"], axis=0)) == 8


def test_the_supplements_schedules():
    zero_shot, few_shot = (load_recipe(f"vilmedsam-{name}").train for name in ("zeroshot", "fewshot"))
    cosine = make_schedule(zero_shot, 1.0, 1000, 10)
    assert [float(cosine(step)) for step in (25, 50, 525, 1000)] == pytest.approx([0.51, 1, 0.5, 0], abs=0.01)
    halving = make_schedule(few_shot, 1.0, 100, 2)
    assert [float(halving(step)) for step in (0, 19, 20, 40)] == [1, 1, 0.5, 0.25]

    params = {"query": {"lora": {"a": np.zeros(1)}}, "head": {"kernel": np.zeros(1)}}
    optimizer = make_optimizer(few_shot, 100, 2)
    updates, _ = optimizer.update(jax.tree.map(np.ones_like, params), optimizer.init(params), params)
    assert (updates["query"]["lora"]["a"][0], updates["head"]["kernel"][0]) == pytest.approx(
        (-1e-4, -5e-5), rel=1e-3
    )
