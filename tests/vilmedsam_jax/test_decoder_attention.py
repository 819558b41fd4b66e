import functools

import jax
import torch

from conversion.twins.vilmedsam import ViLMedSAMTwin
from tests.support import relative_error
from tests.vilmedsam_jax.tiny import MODEL, inputs, model_variables, normal
from vilmedsam_jax import ViLMedSAM
from vilmedsam_jax.decoder_attention import decoder_attention


def test_the_maps_are_the_twins_whole_attention_matrices_summed_over_the_region(monkeypatch):
    variables, (_, maps) = model_variables(MODEL), inputs(MODEL)
    features, region = normal(2, 8, 8, 32), abs(normal(2, 8, 8, seed=1))
    attend, expected = torch.nn.functional.scaled_dot_product_attention, []

    def recording(query, key, value):
        weights = attend(query, key, torch.eye(64).expand(2, 2, 64, 64)).mean(1)
        expected.append((torch.tensor(region).reshape(2, 1, 64) @ weights).reshape(2, 8, 8))
        return attend(query, key, value)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", recording)
    with torch.no_grad():
        ViLMedSAMTwin.from_flax(MODEL, variables).decode(
            torch.tensor(features).movedim(-1, 1), torch.tensor(maps)
        )
    found = jax.jit(functools.partial(decoder_attention, ViLMedSAM(MODEL)))(variables, features, maps, region)
    assert max(relative_error(*pair) for pair in zip(found, expected, strict=True)) < 1e-4
