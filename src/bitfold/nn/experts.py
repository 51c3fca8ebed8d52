"""The forward pass of a mixture of experts, out of grouped GEMMs."""

from collections.abc import Callable

from torch import Tensor

Projection = Callable[[Tensor, Tensor], Tensor]  # of rows and ids, as `grouped_linear` takes them


def mix(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    up: Projection,
    activate: Callable[[Tensor], Tensor],
    down: Projection,
    *,
    weigh_inputs: bool = False,
    in_place: bool = False,
) -> Tensor:
    """The unfused forward pass. `ids` and `weights` are [tokens, chosen].

    `in_place` saves a copy of the layer's largest tensor, but rounds each term to bf16 and allows no gradient.
    """
    weights = weights.unsqueeze(-1)
    if weigh_inputs:
        x = (x.unsqueeze(-2) * weights).to(x.dtype)
    outputs = down(activate(up(x, ids).flatten(0, -2)), ids.flatten()).unflatten(0, ids.shape)
    if not weigh_inputs:
        outputs = outputs.mul_(weights) if in_place else outputs * weights
    return outputs.sum(-2).to(x.dtype)
