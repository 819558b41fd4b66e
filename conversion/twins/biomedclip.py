"""BiomedCLIP in PyTorch, under OpenCLIP's names, so that its files load without a name table."""

from collections import OrderedDict

import torch
import transformers
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn import functional

from conversion.twins.encoders import bert_config
from vilmedsam_jax import ClipConfig, VitConfig


class Block(nn.Module):
    def __init__(self, sizes: VitConfig) -> None:
        super().__init__()
        width, self.heads = sizes.width, sizes.heads
        self.norm1, self.norm2 = nn.LayerNorm(width, sizes.epsilon), nn.LayerNorm(width, sizes.epsilon)
        self.attn = nn.ModuleDict({"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)})
        expand, contract = nn.Linear(width, sizes.mlp_width), nn.Linear(sizes.mlp_width, width)
        self.mlp = nn.Sequential(OrderedDict(fc1=expand, act=nn.GELU(), fc2=contract))

    def forward(self, x: Float[Tensor, "b n c"]) -> Float[Tensor, "b n c"]:
        heads = self.attn["qkv"](self.norm1(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.attn["proj"](functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class Trunk(nn.Module):
    def __init__(self, sizes: VitConfig) -> None:
        super().__init__()
        self.patch_embed = nn.Sequential(
            OrderedDict(proj=nn.Conv2d(3, sizes.width, sizes.patch, sizes.patch))
        )
        self.cls_token = nn.Parameter(torch.zeros(1, 1, sizes.width))
        self.pos_embed = nn.Parameter(torch.zeros(1, 1 + (sizes.image_size // sizes.patch) ** 2, sizes.width))
        self.blocks = nn.Sequential(*(Block(sizes) for _ in range(sizes.depth)))
        self.norm = nn.LayerNorm(sizes.width, sizes.epsilon)

    def forward(self, images: Float[Tensor, "b 3 s s"]) -> Float[Tensor, "b c"]:
        patches = self.patch_embed(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.cls_token.expand(len(images), -1, -1), patches], dim=1) + self.pos_embed
        return self.norm(self.blocks(x))[:, 0]


class BiomedClipTwin(nn.Module):
    def __init__(self, config: ClipConfig) -> None:
        super().__init__()
        width, hidden = config.embedding_width, (config.text.width + config.embedding_width) // 2
        head = nn.Sequential(OrderedDict(proj=nn.Linear(config.vision.width, width, bias=False)))
        self.visual = nn.Sequential(OrderedDict(trunk=Trunk(config.vision), head=head))
        bert = transformers.BertModel(bert_config(config.text), add_pooling_layer=False)
        projection = nn.Sequential(
            nn.Linear(config.text.width, hidden, bias=False), nn.GELU(), nn.Linear(hidden, width, bias=False)
        )
        self.text = nn.ModuleDict({"transformer": bert, "proj": projection})

    def forward(
        self, images: Float[Tensor, "b 3 s s"], ids: Int[Tensor, "t l"], mask: Bool[Tensor, "t l"]
    ) -> tuple[Float[Tensor, "b e"], Float[Tensor, "t e"]]:
        image_embeddings = self.visual(images)
        features = self.text["transformer"](ids, attention_mask=mask).last_hidden_state
        return image_embeddings, self.text["proj"](features[:, 0])
