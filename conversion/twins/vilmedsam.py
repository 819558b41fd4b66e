"""Simple-ViLMedSAM in PyTorch, on the `transformers` SAM. Tensors are channel-first."""

from collections import OrderedDict

import torch
import transformers
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional

from conversion.families.vilmedsam import TWIN
from conversion.twins.encoders import load_tensors, sam_config
from conversion.twins.layers import LoRAFactors
from medseg_nn.masks import Tree, merge
from vilmedsam_jax import DecoderConfig, ViLMedSAMConfig


class LoRAQueryKeyValue(nn.Module):
    """SAM's joint projection, with LoRA on its first and last thirds."""

    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.weight, self.bias, width = base.weight, base.bias, base.in_features
        self.query_lora, self.value_lora = LoRAFactors(width, width, rank), LoRAFactors(width, width, rank)

    def forward(self, x: Float[Tensor, "*b c"]) -> Float[Tensor, "*b 3*c"]:
        joint, width = functional.linear(x, self.weight, self.bias), x.shape[-1]
        joint[..., :width] += x @ self.query_lora.a @ self.query_lora.b
        joint[..., -width:] += x @ self.value_lora.a @ self.value_lora.b
        return joint


def refine_by_affinity(
    features: Float[Tensor, "b c h w"], maps: Float[Tensor, "b h w"]
) -> Float[Tensor, "b h w"]:
    units = functional.normalize(features.flatten(2).float(), dim=1)
    similarity = units.transpose(1, 2) @ units
    affinity = 3 * (similarity - 1.2 * similarity.mean((1, 2), keepdim=True))
    masked = affinity < 0
    masked.diagonal(dim1=1, dim2=2).fill_(False)
    return (affinity.masked_fill(masked, -torch.inf).softmax(-1) @ maps.flatten(1)[..., None]).view_as(maps)


class CrossAttention(nn.Module):
    def __init__(self, width: int, config: DecoderConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(width, config.attention_width) for _ in range(3))
        self.out_proj = nn.Linear(config.attention_width, width)

    def forward(self, x: Float[Tensor, "b n c"], context: Float[Tensor, "b n c"]) -> Float[Tensor, "b n c"]:
        projected = self.q_proj(x), self.k_proj(context), self.v_proj(context)
        heads = (p.unflatten(2, (self.heads, -1)).transpose(1, 2) for p in projected)
        return self.out_proj(functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


class ChannelNorm(nn.LayerNorm):
    def forward(self, x: Float[Tensor, "b c h w"]) -> Float[Tensor, "b c h w"]:
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


def _mlp(width: int, hidden: int) -> nn.Sequential:
    return nn.Sequential(
        OrderedDict(lin1=nn.Linear(width, hidden), act=nn.LeakyReLU(), lin2=nn.Linear(hidden, width))
    )


def _upscaling(width: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.Conv2d(width, width // 2, 3, padding=1),
        nn.LeakyReLU(),
        nn.Conv2d(width // 2, width // 4, 3, padding=1),
        nn.LeakyReLU(),
        ChannelNorm(width // 4, eps=1e-6),
        nn.LeakyReLU(),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.Conv2d(width // 4, width // 8, 3, padding=1),
        nn.LeakyReLU(),
        nn.Conv2d(width // 8, 1, 1),
    )


class DecoderTwin(nn.Module):
    """Its state dict is the authors'. Its batch norm trains as ours does only on single images."""

    def __init__(self, config: ViLMedSAMConfig) -> None:
        super().__init__()
        width, sizes = config.sam.output_width, config.decoder
        self.interaction = config.interaction
        self.norm_input = nn.LayerNorm([2, config.grid, config.grid])
        self.proj = nn.Sequential(
            nn.Conv2d(2, width // 4, 3, padding=1),
            nn.ReLU(),
            nn.BatchNorm2d(width // 4),
            nn.Conv2d(width // 4, width // 2, 3, padding=1),
            nn.ReLU(),
            nn.BatchNorm2d(width // 2),
            nn.Conv2d(width // 2, width, 1),
            nn.ReLU(),
        )
        self.norm1, self.norm_map = nn.LayerNorm(width), nn.LayerNorm(width)
        self.mlp_map = _mlp(width, sizes.mlp_width)
        self.output_upscaling1 = _upscaling(width)
        if config.interaction:
            self.cross_attn1, self.cross_attn2 = CrossAttention(width, sizes), CrossAttention(width, sizes)
            self.norm2, self.norm3, self.norm4 = (nn.LayerNorm(width) for _ in range(3))
            self.mlp = _mlp(width, sizes.mlp_width)
            self.output_upscaling2 = _upscaling(width)

    def forward(
        self,
        features: Float[Tensor, "b c g g"],
        maps: Float[Tensor, "b g g"],
        refined: Float[Tensor, "b g g"],
    ) -> Float[Tensor, "b 1 4*g 4*g"]:
        def as_grid(tokens: Float[Tensor, "b n c"]) -> Float[Tensor, "b c g g"]:
            return tokens.transpose(1, 2).reshape(features.shape)

        f = features.flatten(2).transpose(1, 2)
        p = self.proj(self.norm_input(torch.stack([maps, refined], dim=1)))
        p = self.norm1(p.flatten(2).transpose(1, 2))
        p = self.norm_map(p + self.mlp_map(p))
        if not self.interaction:
            return self.output_upscaling1(as_grid(f + p))
        q = self.norm2(f + self.cross_attn1(f, p))
        m = self.norm3(q + self.mlp(q))
        k = self.norm4(m + self.cross_attn2(m, f))
        return self.output_upscaling1(as_grid(q)) + self.output_upscaling2(as_grid(k))


class ViLMedSAMTwin(nn.Module):
    """The same model as `vilmedsam_jax.ViLMedSAM`; `requires_grad` marks what trains."""

    def __init__(self, config: ViLMedSAMConfig) -> None:
        super().__init__()
        self.config = config
        self.sam = transformers.SamVisionModel(sam_config(config.sam)).requires_grad_(False)
        if config.rank:
            for layer in self.sam.vision_encoder.layers:
                layer.attn.qkv = LoRAQueryKeyValue(layer.attn.qkv, config.rank)
        self.decoder = DecoderTwin(config)

    @classmethod
    def from_flax(cls, config: ViLMedSAMConfig, variables: Tree) -> "ViLMedSAMTwin":
        twin = cls(config)
        load_tensors(twin, TWIN.to_torch(merge(variables["params"], variables["batch_stats"])), TWIN)
        return twin.eval()

    def forward(
        self, images: Float[Tensor, "b 3 s s"], maps: Float[Tensor, "b g g"]
    ) -> Float[Tensor, "b s s"]:
        return self.decode(self.encode_image(images), maps)

    def encode_image(self, images: Float[Tensor, "b 3 s s"]) -> Float[Tensor, "b c g g"]:
        # The encoder's own `forward` refuses other sizes, though its blocks interpolate their positions.
        encoder = self.sam.vision_encoder
        x, positions = encoder.patch_embed.projection(images), encoder.pos_embed.movedim(-1, 1)
        if positions.shape[2:] != x.shape[2:]:
            positions = functional.interpolate(positions, x.shape[2:], mode="bilinear")
        x = x.movedim(1, -1) + positions.movedim(1, -1)
        for layer in encoder.layers:
            x = layer(x)
        return encoder.neck(x)

    def decode(
        self, features: Float[Tensor, "b c g g"], maps: Float[Tensor, "b g g"]
    ) -> Float[Tensor, "b s s"]:
        if self.config.prompter:
            logits = self.decoder(features, maps, refine_by_affinity(features, maps))
        else:
            logits = self.decoder(features, torch.zeros_like(maps), torch.zeros_like(maps))
        return functional.interpolate(logits.float(), self.config.image_size, mode="bilinear")[:, 0]
