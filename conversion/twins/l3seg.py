"""L³Seg in PyTorch, on the `transformers` encoders. Tensors are channel-first."""

import math
from collections import OrderedDict

import torch
import transformers
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn import functional

from conversion.families.l3seg import l3seg_names
from conversion.twins.encoders import bert_config, load_tensors, swin_config, vit_config
from conversion.twins.layers import AdaptedLinear
from l3seg_jax import L3SegConfig, PlainVitConfig, SwinConfig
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


class FeaturePyramid(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(
            [
                nn.ConvTranspose2d(2 * width, width, 2, stride=2, bias=False),
                nn.ConvTranspose2d(inputs, 2 * width, 2, stride=2, bias=False),
                nn.Conv2d(inputs, 4 * width, 1),
                nn.Conv2d(inputs, 8 * width, 1),
            ]
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width << index) for index in range(len(self.convs)))

    def forward(self, x: Float[Tensor, "b c h w"]) -> list[Float[Tensor, "b _c _h _w"]]:
        def stage(index: int, source: Tensor) -> Tensor:
            return self.norms[index](self.convs[index](source).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)

        doubled, pooled = stage(1, x), functional.max_pool2d(x, 2, ceil_mode=True)
        return [stage(0, functional.gelu(doubled)), doubled, stage(2, x), stage(3, pooled)]


def _image_encoder(config: SwinConfig | PlainVitConfig) -> transformers.PreTrainedModel:
    if isinstance(config, SwinConfig):
        return transformers.AutoModel.from_config(swin_config(config), add_pooling_layer=False)
    options = {"add_pooling_layer": False} if config.kind == "vit" else {}
    vit = transformers.AutoModel.from_config(vit_config(config), **options)
    vit.embeddings.mask_token = None  # It serves only pretraining, and is not converted.
    return vit


class L3SegTwin(nn.Module):
    """The same model as `l3seg_jax.L3Seg`, without dropout; `requires_grad` marks what trains."""

    def __init__(self, config: L3SegConfig) -> None:
        super().__init__()
        adapter = config.adapter
        self.config = config
        self.vision = _image_encoder(config.vision)
        self.vision.requires_grad_(config.projection == "dense")
        for name, layer in list(self.vision.named_modules()):
            if adapter and isinstance(layer, nn.Linear) and "position_bias" not in name:
                adapted = AdaptedLinear(layer.in_features, layer.out_features, adapter, layer)
                self.vision.set_submodule(name, adapted)

        if isinstance(config.vision, PlainVitConfig):
            self.pyramid = FeaturePyramid(config.vision.width, config.pyramid_width)
            finest, stages = config.pyramid_width, len(self.pyramid.convs)
        else:
            finest, stages = config.vision.width, len(config.vision.depths)
        widths = [finest * 2**stage for stage in reversed(range(stages - 1))]
        if config.fusion:
            options = {"add_pooling_layer": False} if config.text.token_types else {}
            self.text = transformers.AutoModel.from_config(bert_config(config.text), **options)
            self.text.requires_grad_(False)
            self.fusions = nn.ModuleList(
                GatedCrossAttention(2 * w, config.text.width, adapter) for w in widths
            )
        self.up_blocks = nn.ModuleList(UpBlock(width) for width in widths)
        self.head = nn.Linear(finest, 1)

    @classmethod
    def from_flax(cls, config: L3SegConfig, variables: Tree) -> "L3SegTwin":
        twin, names = cls(config), l3seg_names(config)
        load_tensors(twin, names.to_torch(merge(variables["params"], variables["batch_stats"])), names)
        return twin.eval()

    def forward(
        self, images: Float[Tensor, "b 3 h w"], ids: Int[Tensor, "b l"], mask: Bool[Tensor, "b l"]
    ) -> Float[Tensor, "b h w"]:
        return self.segment(images, self.encode_text(ids, mask) if self.config.fusion else None, mask)

    @torch.no_grad()
    def encode_text(self, ids: Int[Tensor, "b l"], mask: Bool[Tensor, "b l"]) -> Float[Tensor, "b l e"]:
        # RoBERTa would derive positions from the ids, and so depend on what they are padded with.
        positions = torch.arange(ids.shape[1], device=ids.device)[None] + self.config.text.position_offset
        return self.text(input_ids=ids, attention_mask=mask, position_ids=positions).last_hidden_state

    def encode_image(self, images: Float[Tensor, "b 3 h w"]) -> list[Float[Tensor, "b _c _y _x"]]:
        config = self.config.vision
        if isinstance(config, SwinConfig):
            encoded = self.vision.encoder(
                *self.vision.embeddings(images),
                output_hidden_states=True,
                output_hidden_states_before_downsampling=True,
            )
            return list(encoded.reshaped_hidden_states[1:])
        rows, columns = (math.ceil(side / config.patch) for side in images.shape[2:])
        images = functional.interpolate(
            images, (rows * config.patch, columns * config.patch), mode="bilinear"
        )
        options = {"interpolate_pos_encoding": True} if config.kind == "vit" else {}
        patches = self.vision(images, **options).last_hidden_state[:, 1 + config.registers :]
        return self.pyramid(patches.transpose(1, 2).unflatten(2, (rows, columns)))

    def segment(
        self, images: Float[Tensor, "b 3 h w"], text: Float[Tensor, "b l e"] | None, mask: Bool[Tensor, "b l"]
    ) -> Float[Tensor, "b h w"]:
        x, *skips = reversed(self.encode_image(images))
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
