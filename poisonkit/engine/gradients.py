"""One backward pass for all of a step's losses, and sharpness-aware minimisation on top of it."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from poisonkit.engine.learner import Loss
from poisonkit.engine.networks import Network


def compute_losses_and_gradients(
    losses: Mapping[str, Loss], networks: Mapping[str, Network], sam_on: Collection[str], sam_rho: Tensor
) -> tuple[dict[str, Tensor], dict[str, list[Tensor]]]:
    """Return each loss at the current weights and its gradient, which is the SAM gradient for networks in `sam_on`."""
    values, gradients = _compute_gradients(losses, networks)
    perturbed = {name: _perturb_weights(networks[name], gradients[name], sam_rho) for name in losses if name in sam_on}
    if perturbed:
        gradients |= _compute_gradients({name: losses[name] for name in perturbed}, perturbed)[1]
    return values, gradients


def _compute_gradients(
    losses: Mapping[str, Loss], networks: Mapping[str, Network]
) -> tuple[dict[str, Tensor], dict[str, list[Tensor]]]:
    values = {name: loss(networks[name]) for name, loss in losses.items()}
    weights = [weight for name in losses for weight in networks[name].weights]
    # Summing gives each member the gradient of its own loss alone, also when another member's is NaN.
    flat = iter(torch.autograd.grad(torch.stack(list(values.values())).sum(), weights))
    gradients = {name: [next(flat) for _ in networks[name].weights] for name in losses}
    return {name: value.detach() for name, value in values.items()}, gradients


def _perturb_weights(network: Network, gradients: Sequence[Tensor], rho: Tensor) -> Network:
    """Move each member by `rho` along its own gradient, with one norm over the whole network (Foret et al. 2021)."""
    norms = torch.stack([gradient.reshape(len(rho), -1).norm(dim=1) for gradient in gradients]).norm(dim=0)
    scale = (rho / (norms + 1e-12)).unsqueeze(1).expand(-1, network.copies).reshape(-1, 1, 1)
    pairs = zip(network.weights, gradients, strict=True)
    return network.with_weights(
        [weight.detach().addcmul(scale, gradient).requires_grad_() for weight, gradient in pairs]
    )
