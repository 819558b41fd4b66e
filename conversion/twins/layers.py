"""Adapted linear layers in PyTorch."""

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional

from medseg_nn import Adapter


class L3Factors(nn.Module):
    def __init__(self, inputs: int, outputs: int, rank: int) -> None:
        super().__init__()
        self.a_gamma = nn.Parameter(torch.randn(inputs, rank) * 1e-3)
        self.b_gamma = nn.Parameter(torch.zeros(rank, outputs))
        self.a_beta = nn.Parameter(torch.randn(inputs, rank) * 1e-3)
        self.b_beta = nn.Parameter(torch.zeros(rank, outputs))

    def forward(self, x: Float[Tensor, "*b i"], base: Float[Tensor, "*b o"]) -> Float[Tensor, "*b o"]:
        return (1 + x @ self.a_gamma @ self.b_gamma) * base + x @ self.a_beta @ self.b_beta


class LoRAFactors(nn.Module):
    def __init__(self, inputs: int, outputs: int, rank: int) -> None:
        super().__init__()
        self.a = nn.Parameter(torch.empty(inputs, rank).uniform_(-(inputs**-0.5), inputs**-0.5))
        self.b = nn.Parameter(torch.zeros(rank, outputs))

    def forward(self, x: Float[Tensor, "*b i"], base: Float[Tensor, "*b o"]) -> Float[Tensor, "*b o"]:
        return base + x @ self.a @ self.b


class AdaptedLinear(nn.Module):
    """An adapter on the weights of `base` or, without one, on the identity."""

    def __init__(self, inputs: int, outputs: int, adapter: Adapter, base: nn.Linear | None = None) -> None:
        super().__init__()
        self.weight: Tensor | None = base.weight if base else None
        self.bias: Tensor | None = base.bias if base else None
        self.kind, self.outputs = adapter.kind, outputs
        factors = L3Factors if adapter.kind == "l3" else LoRAFactors
        self.add_module(adapter.kind, factors(inputs, outputs, adapter.rank))

    def forward(self, x: Float[Tensor, "*b i"]) -> Float[Tensor, "*b o"]:
        if self.weight is not None:
            base = functional.linear(x, self.weight, self.bias)
        elif self.outputs > x.shape[-1]:
            base = functional.pad(x, (0, self.outputs - x.shape[-1]))
        else:
            base = x[..., : self.outputs]
        return getattr(self, self.kind)(x, base)
