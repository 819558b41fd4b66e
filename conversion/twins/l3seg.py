"""L³Seg in PyTorch, on the `transformers` encoders. Tensors are channel-first."""

import math
from collections import OrderedDict

import torch
import transformers
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn import functional

from conversion.families.l3seg import l3seg_names
from conversion.twins.encoders import bert_config, load_tensors, swin_config
from conversion.twins.layers import AdaptedLinear
from l3seg_jax import L3SegConfig
from medseg_nn import Adapter
from medseg_nn.masks import Tree, merge


def _add_positions(x: Float[Tensor, "b n c"]) -> Float[Tensor, "b n c"]:
    _, count, width = x.shape
    rates = torch.exp(torch.arange(0, width, 2, device=x.device) * (-math.log(10_000) / width))
    angles = torch.arange(count, device=x.device)[:, None] * rates
    return x + torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)[:, :width].to(x.dtype)


class GatedCrossAttention(nn.Module):
    def __init__(self, width: int, text_width: int, adapter: Adapter | None) -> None:
        super().__init__()
        self.query, self.key, self.value, self.gate = (
            AdaptedLinear(inputs, width, adapter) if adapter else nn.Linear(inputs, width)
            for inputs in (width, text_width, text_width, width)
        )
        self.alpha = nn.Parameter(torch.ones(()))
        self.norm = nn.LayerNorm(width)

    def forward(
        self, x: Float[Tensor, "b c h w"], text: Float[Tensor, "b l e"], mask: Bool[Tensor, "b l"]
    ) -> Float[Tensor, "b c h w"]:
        tokens, text = _add_positions(x.flatten(2).transpose(1, 2)), _add_positions(text)
        one_head = (self.query(tokens)[:, None], self.key(text)[:, None], self.value(text)[:, None])
        fused = functional.scaled_dot_product_attention(*one_head, attn_mask=mask[:, None, None])[:, 0]
        tokens = self.norm(tokens + self.alpha * fused * torch.sigmoid(self.gate(fused)))
        return tokens.transpose(1, 2).reshape(x.shape)


class UpBlock(nn.Module):
    """Its state dict loads into MONAI's `UnetrUpBlock`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        upsample = nn.ConvTranspose2d(2 * width, width, 2, stride=2, bias=False)
        self.transp_conv = nn.Sequential(OrderedDict(conv=upsample))
        self.conv_block = nn.Sequential()
        for index, inputs in ((1, 2 * width), (2, width)):
            conv = nn.Conv2d(inputs, width, 3, padding=1, bias=False)
            self.conv_block.add_module(f"conv{index}", nn.Sequential(OrderedDict(conv=conv)))
            self.conv_block.add_module(f"norm{index}", nn.BatchNorm2d(width))
            self.conv_block.add_module(f"activation{index}", nn.LeakyReLU(0.01, inplace=True))

    def forward(
        self, x: Float[Tensor, "b i y x"], skip: Float[Tensor, "b c h w"]
    ) -> Float[Tensor, "b c h w"]:
        x = self.transp_conv(x)[..., : skip.shape[2], : skip.shape[3]]
        return self.conv_block(torch.cat([x, skip], dim=1))


class L3SegTwin(nn.Module):
    """The same model as `l3seg_jax.L3Seg`; `requires_grad` marks what trains."""

    def __init__(self, config: L3SegConfig) -> None:
        super().__init__()
        adapter = config.adapter
        self.config = config
        self.vision = transformers.AutoModel.from_config(swin_config(config.vision), add_pooling_layer=False)
        self.vision.requires_grad_(config.projection == "dense")
        for name, layer in list(self.vision.named_modules()):
            if adapter and isinstance(layer, nn.Linear) and "position_bias" not in name:
                adapted = AdaptedLinear(layer.in_features, layer.out_features, adapter, layer)
                self.vision.set_submodule(name, adapted)

        widths = [config.vision.width * 2**stage for stage in reversed(range(len(config.vision.depths) - 1))]
        if config.fusion:
            options = {"add_pooling_layer": False} if config.text.token_types else {}
            self.text = transformers.AutoModel.from_config(bert_config(config.text), **options)
            self.text.requires_grad_(False)
            self.fusions = nn.ModuleList(
                GatedCrossAttention(2 * w, config.text.width, adapter) for w in widths
            )
        self.up_blocks = nn.ModuleList(UpBlock(width) for width in widths)
        self.head = nn.Linear(config.vision.width, 1)

    @classmethod
    def from_flax(cls, config: L3SegConfig, variables: Tree) -> "L3SegTwin":
        twin = cls(config)
        load_tensors(twin, l3seg_names(config).to_torch(merge(variables["params"], variables["batch_stats"])))
        return twin.eval()

    def forward(
        self, images: Float[Tensor, "b 3 h w"], ids: Int[Tensor, "b l"], mask: Bool[Tensor, "b l"]
    ) -> Float[Tensor, "b h w"]:
        return self.segment(images, self.encode_text(ids, mask) if self.config.fusion else None, mask)

    @torch.no_grad()
    def encode_text(self, ids: Int[Tensor, "b l"], mask: Bool[Tensor, "b l"]) -> Float[Tensor, "b l e"]:
        return self.text(input_ids=ids, attention_mask=mask).last_hidden_state

    def segment(
        self, images: Float[Tensor, "b 3 h w"], text: Float[Tensor, "b l e"] | None, mask: Bool[Tensor, "b l"]
    ) -> Float[Tensor, "b h w"]:
        encoded = self.vision.encoder(
            *self.vision.embeddings(images),
            output_hidden_states=True,
            output_hidden_states_before_downsampling=True,
        )
        x, *skips = reversed(encoded.reshaped_hidden_states[1:])
        for index, skip in enumerate(skips):
            if text is not None:
                x = self.fusions[index](x, text, mask)
            x = self.up_blocks[index](x, skip)
        logits = self.head(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return functional.interpolate(logits.float(), images.shape[2:], mode="bilinear")[:, 0]


def dice_bce_loss(
    logits: Float[Tensor, "b h w"], masks: Float[Tensor, "b h w"], *, squared: bool = False
) -> Float[Tensor, ""]:
    probabilities = logits.sigmoid()
    overlap = (probabilities * masks).sum((1, 2))
    total = (probabilities**2 + masks**2 if squared else probabilities + masks).sum((1, 2))
    dice = (2 * overlap + 1e-5) / (total + 1e-5)
    return (1 - dice).mean() + functional.binary_cross_entropy_with_logits(logits, masks)
