"""The whole pipeline, with a tiny CLIP that is trained here to tell two kinds of lesion apart."""

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from PIL import Image

import medseg_jax
from medseg_jax.data.phantoms import draw_phantom
from medseg_jax.metrics.scores import Overlap

WORDS = ("bright", "dark")


def train_clip(folder):
    """On scans with neither, either or both lesions, to say which of the words fit."""
    vocabulary = {word: index for index, word in enumerate(["?", *WORDS, "<end>"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="?"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("$A <end>", None, [("<end>", 3)])
    tower = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    special = {"bos_token_id": 0, "pad_token_id": 0, "eos_token_id": 3}
    config = transformers.CLIPConfig(
        text_config={**tower, **special, "num_hidden_layers": 1, "vocab_size": 4},
        vision_config={**tower, "num_hidden_layers": 2, "image_size": 64, "patch_size": 8},
        projection_dim=16,
        attn_implementation="eager",
    )
    torch.manual_seed(0)
    clip, rng = transformers.CLIPModel(config), np.random.default_rng(0)

    present = rng.random((384, 2)) < 0.6
    phantoms = [draw_phantom(rng, np.array(WORDS)[row]) for row in present]
    pixels = torch.tensor(np.stack([Image.fromarray(scan).resize((64, 64)) for scan, _ in phantoms]))
    pixels = ((pixels / 255 - 0.45) / 0.27)[:, None].expand(-1, 3, -1, -1)
    masks = np.array(
        [[masks.get(word, np.zeros((128, 128), bool)) for word in WORDS] for _, masks in phantoms]
    )
    elsewhere = torch.tensor(~masks.reshape(-1, 2, 8, 16, 8, 16).any((3, 5)).reshape(-1, 2, 64))
    ids = torch.tensor([tokenizer.encode(word).ids for word in WORDS])

    # Fixed, distinct text embeddings keep the two towers from collapsing together.
    torch.nn.init.normal_(clip.text_model.embeddings.token_embedding.weight)
    torch.nn.init.normal_(clip.vision_model.embeddings.position_embedding.weight)
    for frozen in (clip.text_model, clip.text_projection):
        frozen.requires_grad_(False)
    # In a deep CLIP the patches still hold the evidence at the bottleneck, so here no token mixes before it.
    first, bottleneck = clip.vision_model.encoder.layers[0], []
    for parameter in first.self_attn.out_proj.parameters():
        parameter.requires_grad_(False).zero_()
    first.register_forward_hook(lambda _, __, tokens: bottleneck.append(tokens))

    optimizer = torch.optim.AdamW(clip.parameters(), 2e-3)
    for step in range(400):
        rows, word = rng.choice(len(pixels), 32), step % 2
        logits, truth = clip(ids, pixels[rows]).logits_per_image, torch.tensor(present[rows])
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, truth.float())
        # M2IB keeps whatever a score is sensitive to. With two words and so few scans, a CLIP would lean on
        # both lesions for either word, so it is also taught to lean on the one that the word names.
        (gradient,) = torch.autograd.grad(logits[:, word].sum(), bottleneck.pop(), create_graph=True)
        sensitivity = gradient[:, 1:].norm(dim=-1)
        stray = (sensitivity * elsewhere[rows, word]).sum(1) / sensitivity.sum(1)
        optimizer.zero_grad()
        (loss + stray[truth[:, word]].mean()).backward()
        optimizer.step()
    clip.save_pretrained(folder)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


@pytest.mark.lengthy
def test_naming_one_lesion_gives_its_mask_and_naming_the_other_gives_the_other(medseg, tmp_path):
    clip, rng, rows = train_clip(tmp_path / "clip"), np.random.default_rng(1), ["image,mask,text"]
    for index in range(256):
        scan, masks = draw_phantom(rng, WORDS)
        Image.fromarray(scan).save(tmp_path / f"{index}.png")
        for word in WORDS:
            Image.fromarray(masks[word]).save(tmp_path / f"{index}_{word}.png")
            rows.append(f"{index}.png,{index}_{word}.png,{word}")
    (tmp_path / "table.csv").write_text("\n".join(rows))
    settings = [f"--set=model.clip={clip}", "--set=model.beta=0.5", "--set=train.epochs=45"]
    medseg("train", "vilmedsam-tiny", "--data", tmp_path, "--out", tmp_path / "run", *settings)

    segmenter, scores = medseg_jax.load(tmp_path / "run"), []
    for scan, masks in (draw_phantom(rng, WORDS) for _ in range(48)):
        predictions = segmenter.predict(scan, WORDS)
        scores.append([[Overlap.of(mask, masks[word]).dice for word in WORDS] for mask in predictions])
    dice = np.mean(scores, axis=0)
    print(f"Dice, by the word given and the lesion scored:\n{dice}")
    assert dice.diagonal().min() >= 0.8 and np.fliplr(dice).diagonal().max() < 0.2
