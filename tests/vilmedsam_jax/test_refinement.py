import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import relative_error
from tests.vilmedsam_jax.tiny import normal
from vilmedsam_jax import refine_by_affinity

refine = jax.jit(refine_by_affinity)
quick = settings(max_examples=20, deadline=None, derandomize=True, database=None)
SEEDS, LIKENESS = st.integers(0, 2**16), st.floats(0, 30)


def case(seed, likeness):
    """The more `likeness`, the higher the mean similarity of the tokens."""
    return normal(2, 17, 17, 8, seed=seed) + np.float32(likeness), normal(2, 17, 17, seed=seed + 1)


@quick
@given(SEEDS, LIKENESS)
def test_refinement_stays_within_each_maps_range(seed, likeness):
    features, maps = case(seed, likeness)
    refined = np.asarray(refine(features, maps))
    assert (refined.min((1, 2)) >= maps.min((1, 2)) - 1e-5).all()
    assert (refined.max((1, 2)) <= maps.max((1, 2)) + 1e-5).all()


@quick
@given(SEEDS, st.floats(0, 1))
def test_refinement_turns_with_the_image(seed, likeness):
    features, maps = case(seed, likeness)
    turned = refine(np.rot90(features, axes=(1, 2)), np.rot90(maps, axes=(1, 2)))
    assert relative_error(turned, np.rot90(refine(features, maps), axes=(1, 2))) < 1e-3


def test_the_threshold_is_each_images_own():
    features, maps = case(0, 0.5)
    alone = refine(features[:1], maps[:1])
    features[1] += 3
    assert relative_error(refine(features, maps)[:1], alone) < 1e-5


def test_tokens_keep_themselves_when_the_threshold_masks_everything():
    features, maps = case(0, 30)
    np.testing.assert_allclose(refine(features, maps), maps, rtol=1e-6)


def test_tokens_of_zeros_have_finite_gradients():
    features, maps = case(0, 0.5)
    features[:, 0] = 0
    assert np.isfinite(jax.jit(jax.grad(lambda f: refine(f, maps).sum()))(features)).all()
