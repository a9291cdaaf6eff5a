"""Linear maps and embeddings."""

from __future__ import annotations

from typing import Any

from opscript.nn import functional as F
from opscript.nn import init
from opscript.nn.module import Layer, Module
from opscript.nn.parameter import Parameter
from opscript.nn.weights import Device, DTypeLike, Weighted, blank, fill_uniformly
from opscript.ops.eager.tensor import Tensor

__all__ = ["Bilinear", "CosineSimilarity", "Embedding", "EmbeddingBag", "Identity", "Linear", "PairwiseDistance"]


class Identity(Module):
    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__()

    def forward(self, input):  # type: ignore[no-untyped-def]  # in a script it takes any type, and gives that type
        return input


class Linear(Weighted):
    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: Device = None, dtype: DTypeLike = None
    ) -> None:
        super().__init__(in_features=in_features, out_features=out_features)
        self._make(blank([out_features, in_features], device, dtype), blank([out_features], device, dtype, bias))

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)


class Bilinear(Weighted):
    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: DTypeLike = None,
    ) -> None:
        super().__init__(in1_features=in1_features, in2_features=in2_features, out_features=out_features)
        weight = blank([out_features, in1_features, in2_features], device, dtype)
        self._make(weight, blank([out_features], device, dtype, bias))

    def reset_parameters(self) -> None:
        fill_uniformly((self.weight, self.bias), self.in1_features)

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return F.bilinear(input1, input2, self.weight, self.bias)


class _Table(Layer):
    def _make(self, weight: object, device: Device, dtype: DTypeLike) -> None:
        rows, width = self.num_embeddings, self.embedding_dim
        if self.padding_idx is not None:
            if not -rows <= self.padding_idx < rows:
                raise AssertionError(f"padding_idx {self.padding_idx} is not one of {rows} rows")
            self.padding_idx: int | None = self.padding_idx % rows
        self.weight = blank([rows, width], device, dtype) if weight is None else Parameter(weight)
        if weight is None:
            self.reset_parameters()
        elif self.weight.shape != (rows, width):
            raise AssertionError(f"the weight must have shape {[rows, width]}, not {list(self.weight.shape)}")

    def reset_parameters(self) -> None:
        init.normal_(self.weight)
        if self.padding_idx is not None:
            self.weight[self.padding_idx] = 0

    @classmethod
    def from_pretrained(cls: Any, embeddings: Tensor, freeze: bool = True, *args: object, **kwargs: object) -> Any:
        return cls(*embeddings.shape, *args, _weight=embeddings, **kwargs).requires_grad_(not freeze)


class Embedding(_Table):
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: Device = None,
        dtype: DTypeLike = None,
    ) -> None:
        super().__init__(num_embeddings=num_embeddings, embedding_dim=embedding_dim, padding_idx=padding_idx)
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        self._make(_weight, device, dtype)
        self.requires_grad_(not _freeze)

    def forward(self, input: Tensor) -> Tensor:
        return F.embedding(input, self.weight, self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq)


class EmbeddingBag(_Table):
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: Device = None,
        dtype: DTypeLike = None,
    ) -> None:
        super().__init__(num_embeddings=num_embeddings, embedding_dim=embedding_dim, mode=mode, padding_idx=padding_idx)
        self.max_norm, self.norm_type, self.include_last_offset = max_norm, norm_type, include_last_offset
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        self._make(_weight, device, dtype)

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        options = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.mode, self.sparse
        last, padding = self.include_last_offset, self.padding_idx
        return F.embedding_bag(input, self.weight, offsets, *options, per_sample_weights, last, padding)


class CosineSimilarity(Layer):
    def __init__(self, dim: int = 1, eps: float = 1e-8) -> None:
        super().__init__(dim=dim, eps=eps)

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return F.cosine_similarity(x1, x2, self.dim, self.eps)


class PairwiseDistance(Layer):
    def __init__(self, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> None:
        super().__init__(p=p, eps=eps, keepdim=keepdim)

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return F.pairwise_distance(x1, x2, self.p, self.eps, self.keepdim)
