"""Writes one of the papers' architectures, with random weights, as a folder like those on the hub."""

import sys
from pathlib import Path

import transformers

from conversion.twins.encoders import bert_config, swin_config
from l3seg_jax import L3SegConfig

if __name__ == "__main__":
    name, folder = sys.argv[1], Path(sys.argv[2])
    paper = L3SegConfig()
    configs = {
        "vision": swin_config(paper.vision),
        "text": bert_config(paper.text),
        "sam": transformers.SamConfig(),
    }
    transformers.AutoModel.from_config(configs[name]).save_pretrained(folder)
    if name == "text":
        (folder / "vocab.txt").write_text(
            "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "lesion"])
        )
