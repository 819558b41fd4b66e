import dataclasses
import functools

import jax
import numpy as np
import pytest
import torch
from PIL import Image

from conversion import (
    ConversionError,
    authors_tensors,
    load_pretrained,
    read_authors_checkpoint,
    read_tensors,
)
from medseg_nn import merge, partition
from tests.support import relative_error, shared
from tests.vilmedsam_jax import tiny
from vilmedsam_jax import SAM_VIT_B, Decoder, ViLMedSAM, ViLMedSAMConfig, refine_by_affinity

# The format does not record the number of heads, which is the authors'.
SMALL = dataclasses.replace(tiny.MODEL, decoder=dataclasses.replace(tiny.MODEL.decoder, heads=8))


@pytest.fixture(scope="module")
def imported():
    return read_authors_checkpoint(shared("golden/vilmedsam/best_model.pth"))


@pytest.fixture(scope="module")
def golden():
    case = read_tensors(shared("golden/vilmedsam/case.safetensors"))
    features = case.pop("image_embedding").astype(np.float32).transpose(0, 2, 3, 1)
    return {name: tensor[:, 0] for name, tensor in case.items()} | {"features": features}


def save(folder, decoder, lora):
    (folder / "lora").mkdir()
    decoder, lora = jax.tree.map(torch.tensor, (decoder, lora))
    torch.save(
        {"model": decoder, "epoch": 3, "optimizer": {"step": torch.ones(())}}, folder / "best_model.pth"
    )
    torch.save(lora | {"mask_decoder.iou_token.weight": torch.ones(1, 4)}, folder / "lora" / "best_model.pth")
    return folder / "best_model.pth"


def test_the_architecture_is_inferred(imported):
    assert imported[0] == ViLMedSAMConfig(SAM_VIT_B)


def test_refinement_and_decoder_match_the_released_code(imported, golden):
    config, variables = imported
    decoder_variables = {collection: tree["decoder"] for collection, tree in variables.items()}
    decode = functools.partial(
        jax.jit(Decoder(config.decoder).apply), decoder_variables, golden["features"], golden["attribution"]
    )
    refined = jax.jit(refine_by_affinity)(golden["features"], golden["attribution"])
    assert relative_error(refined, golden["refined_attribution"]) < 1e-3
    assert relative_error(decode(golden["refined_attribution"]), golden["logits"]) < 1e-4
    assert relative_error(decode(refined), golden["logits"]) < 1e-3


@pytest.mark.real_weights
def test_the_imported_lora_gives_the_released_codes_embedding(imported, golden):
    config, variables = imported
    variables = merge(variables, {"params": {"sam": load_pretrained("facebook/sam-vit-base")[1]["params"]}})
    image = Image.open(shared("golden/vilmedsam/image.png")).convert("RGB")
    width, height = (int(side * 1024 / max(image.size) + 0.5) for side in image.size)
    bgr = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))[..., ::-1]
    padded = np.pad(bgr, ((0, 1024 - height), (0, 1024 - width), (0, 0)))
    images = (padded[None] - np.float32([123.675, 116.28, 103.53])) / np.float32([58.395, 57.12, 57.375])

    features = jax.jit(functools.partial(ViLMedSAM(config).apply, method="encode_image"))(variables, images)
    assert relative_error(features, golden["features"]) < 2e-3


def test_the_released_files_tensors_are_written_back(imported):
    decoder, lora = authors_tensors(*imported)
    stored = read_tensors(shared("golden/vilmedsam/best_model.pth")).items()
    np.testing.assert_equal(
        decoder, {n.removeprefix("model."): t for n, t in stored if "num_batches" not in n}
    )
    np.testing.assert_equal(lora, read_tensors(shared("golden/vilmedsam/lora/best_model.pth")))


def test_all_that_trained_survives_a_round_trip(tmp_path):
    variables = tiny.model_variables(SMALL)
    path = save(tmp_path, *authors_tensors(SMALL, variables))
    config, read = read_authors_checkpoint(path, SMALL.sam)
    trained, _ = partition(variables["params"], ViLMedSAM(SMALL).trainable_mask(variables["params"]))
    assert config == SMALL
    np.testing.assert_equal(read, variables | {"params": trained})


@pytest.mark.parametrize(
    ("damage", "sam", "message"),
    [
        (lambda decoder, lora: decoder.pop("norm4.bias"), SMALL.sam, r"1 missing tensor \(norm4.bias"),
        (lambda decoder, lora: decoder.update(extra=np.ones(1)), SMALL.sam, r"1 unexpected tensor \(extra"),
        (lambda decoder, lora: lora.pop("w_b_003"), SMALL.sam, r"1 missing tensor \(w_b_003"),
        (lambda decoder, lora: decoder.clear(), SMALL.sam, "not in the authors' format"),
        (lambda decoder, lora: None, SAM_VIT_B, "16 wide, but the one given is 768"),
        (lambda decoder, lora: None, None, "not ViT-B, L or H"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path, damage, sam, message):
    tensors = authors_tensors(SMALL, tiny.model_variables(SMALL))
    damage(*tensors)
    with pytest.raises(ConversionError, match=message):
        read_authors_checkpoint(save(tmp_path, *tensors), sam)


def test_a_missing_lora_file_is_named(tmp_path):
    path = save(tmp_path, {}, {})
    (tmp_path / "lora" / "best_model.pth").unlink()
    with pytest.raises(ConversionError, match=r"lora.best_model\.pth does not exist"):
        read_authors_checkpoint(path)
