"""The tanh-squashed Gaussian policy of CQL and BEAR."""

import math

from torch import Tensor
from torch.nn.functional import softplus

LOG_STD_RANGE = (-20, 2)


def sample_pre_tanh(output: Tensor, noise: Tensor) -> Tensor:
    """Samples before tanh, (members, rows, n, actions), from an actor's output and standard normal noise."""
    mean, log_std = output.unsqueeze(2).chunk(2, dim=-1)
    return mean + log_std.clamp(*LOG_STD_RANGE).exp() * noise


def sample_with_log_densities(output: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    u = sample_pre_tanh(output, noise)
    log_std = output.unsqueeze(2).chunk(2, dim=-1)[1].clamp(*LOG_STD_RANGE)
    log_jacobian = 2 * (math.log(2) - u - softplus(-2 * u))  # log(1 - tanh(u)^2), finite for any u
    return u.tanh(), (-0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi) - log_jacobian).sum(dim=-1)
