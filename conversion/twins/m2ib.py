"""M2IB in PyTorch, on the `transformers` CLIP, for one image at a time."""

import math
from collections.abc import Callable

import torch
import transformers
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from conversion.families.clip import CLIP
from conversion.twins.encoders import clip_config, load_tensors
from medseg_nn.masks import Tree
from vilmedsam_jax import ClipConfig


class M2ibTwin:
    """The bottleneck follows vision block `layer`, and `noise` has one draw for each step."""

    def __init__(
        self, config: ClipConfig, variables: Tree, layer: int, beta: float = 0.1, sigma: float = 1.0
    ) -> None:
        self.clip = transformers.CLIPModel(clip_config(config)).eval()
        unused = {"logit_scale": self.clip.logit_scale.detach().numpy()}
        load_tensors(self.clip, CLIP.names.to_torch(variables["params"]) | unused, CLIP.names)
        self.layer, self.beta, self.sigma, self.size = layer, beta, sigma, config.vision.image_size

    def as_released(
        self, image: Float[Tensor, "1 3 s s"], ids: Int[Tensor, "1 l"], noise: Float[Tensor, "10 n c"]
    ) -> Float[Tensor, "s s"]:
        """The authors' way: both towers run whole, forward and backward, at every step."""
        self.clip.requires_grad_(True)
        block = self.clip.vision_model.encoder.layers[self.layer]

        def similarity(kept: Tensor, replacement: Tensor) -> Tensor:
            self.clip.zero_grad()
            with block.register_forward_hook(lambda _module, _inputs, x: kept * x + replacement):
                embedding = self.clip.get_image_features(image).pooler_output
            return functional.cosine_similarity(embedding, self.clip.get_text_features(ids).pooler_output)

        return self._optimise(self._features(image), similarity, noise)

    def with_cached_features(
        self, image: Float[Tensor, "1 3 s s"], ids: Int[Tensor, "1 l"], noise: Float[Tensor, "10 n c"]
    ) -> Float[Tensor, "s s"]:
        """The same map, with the text and the blocks before the bottleneck run once, and frozen weights."""
        self.clip.requires_grad_(False)
        vision = self.clip.vision_model
        x, text = self._features(image), self.clip.get_text_features(ids).pooler_output

        def similarity(kept: Tensor, replacement: Tensor) -> Tensor:
            z = kept * x + replacement
            for block in vision.encoder.layers[self.layer + 1 :]:
                z = block(z, None)
            return functional.cosine_similarity(
                self.clip.visual_projection(vision.post_layernorm(z[:, 0])), text
            )

        # The last step's update never reaches the map.
        return self._optimise(x, similarity, noise, skip_last=True)

    @torch.no_grad()
    def _features(self, image: Float[Tensor, "1 3 s s"]) -> Float[Tensor, "1 n c"]:
        vision = self.clip.vision_model
        x = vision.pre_layrnorm(vision.embeddings(image))
        for block in vision.encoder.layers[: self.layer + 1]:
            x = block(x, None)
        return x

    def _optimise(
        self,
        x: Float[Tensor, "1 n c"],
        similarity: Callable[[Tensor, Tensor], Tensor],
        noise: Float[Tensor, "10 n c"],
        skip_last: bool = False,
    ) -> Float[Tensor, "s s"]:
        a = torch.full_like(x, 5.0, requires_grad=True)
        optimiser = torch.optim.Adam([a], lr=1.0)
        for step, epsilon in enumerate(noise, 1):
            kept = a.sigmoid()
            kl = 0.5 * ((kept * x / self.sigma) ** 2 + (1 - kept) ** 2 - 1 - 2 * functional.logsigmoid(-a))
            if skip_last and step == len(noise):
                break
            cosine = similarity(kept, (1 - kept) * self.sigma * epsilon)
            optimiser.zero_grad()
            (self.beta * kl.mean() - cosine.sum()).backward()
            optimiser.step()
        side = math.isqrt(x.shape[1] - 1)
        patches = kl.detach().sum(-1)[:, 1:].view(1, 1, side, side)
        resized = functional.interpolate(patches, self.size, mode="bilinear")[0, 0]
        return (resized - resized.min()) / (resized.max() - resized.min())
