"""Random models written by `transformers`, as folders like those on the hub."""

import json
import shutil

import torch
import transformers

SMALL_SWIN = {"embed_dim": 12, "depths": [2, 2, 2, 2], "num_heads": [1, 2, 3, 4]}
SMALL_VITS = ("vit", "dinov2", "dinov2_with_registers")
_SMALL_TRANSFORMER = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "bright", "dark", "ring", "lesion", "##s"]


def randomise(model, seed=0):
    """Moves every parameter off its initial value, which is often 0 or 1."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            is_matrix = parameter.ndim > 1 and not name.endswith(("logit_scale", "table"))
            parameter += noise * (parameter[0].numel() ** -0.5 if is_matrix else 0.2)
    return model.eval()


def swin(version, seed=0, **settings):
    torch.manual_seed(seed)
    if version == 1:
        model = transformers.SwinForImageClassification(transformers.SwinConfig(**settings))
    else:
        config = transformers.Swinv2Config(**{"image_size": 256, "window_size": 8} | settings)
        model = transformers.Swinv2ForImageClassification(config)
    return randomise(model, seed)


def small_distilbert(seed=0):
    torch.manual_seed(seed)
    config = transformers.DistilBertConfig(
        vocab_size=len(WORDS), dim=24, n_layers=2, n_heads=3, hidden_dim=40
    )
    return randomise(transformers.DistilBertForMaskedLM(config), seed)


def small_vit(model_type):
    torch.manual_seed(0)
    mlp = {"intermediate_size": 40} if model_type == "vit" else {"mlp_ratio": 2}
    config = transformers.AutoConfig.for_model(
        model_type, image_size=20, patch_size=4, **_SMALL_TRANSFORMER, **mlp
    )
    return randomise(transformers.AutoModelForImageClassification.from_config(config))


def small_roberta(model_type="roberta"):
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "intermediate_size": 40, "max_position_embeddings": 22, "type_vocab_size": 1}
    config = transformers.AutoConfig.for_model(model_type, layer_norm_eps=1e-5, **_SMALL_TRANSFORMER, **sizes)
    return randomise(transformers.AutoModelForMaskedLM.from_config(config))


def save_as_pickle(model, folder, legacy=False):
    """As the paper's encoders are published: `config.json` and `pytorch_model.bin`."""
    folder.mkdir(parents=True, exist_ok=True)
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin", _use_new_zipfile_serialization=not legacy)
    return folder


def write_swin_v2(folder, model, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)):
    save_as_pickle(model, folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": mean, "image_std": std}))
    return folder


def write_small_distilbert(folder, seed=0):
    save_as_pickle(small_distilbert(seed), folder)
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    return folder


def write_clinicalbert(folder, published):
    """The real configuration and tokenizer files in `published`, with random weights."""
    model = transformers.DistilBertForMaskedLM(transformers.AutoConfig.from_pretrained(published))
    save_as_pickle(model, folder, legacy=True)
    for file in published.iterdir():
        shutil.copyfile(file, folder / file.name)
    return folder
