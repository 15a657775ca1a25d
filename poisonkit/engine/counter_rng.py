"""Random numbers as a hash of (seed, stream, step, draw, position).

There is no generator state: a member's samples do not depend on the rest of the population, a checkpoint needs only
the step, and sampling compiles and replays as plain tensor arithmetic.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from poisonkit.rng import Stream

LOW_32_BITS = 2**32 - 1


def hash_words(x: Tensor) -> Tensor:
    """A bijection of 32-bit values held in int64. Both multipliers are below 2**31, so nothing overflows."""
    x = (x ^ (x >> 16)) * 0x21F0AAAD & LOW_32_BITS
    x = (x ^ (x >> 15)) * 0x735A2D97 & LOW_32_BITS
    return x ^ (x >> 15)


def create_member_keys(stream: Stream, seeds: Sequence[int]) -> Tensor:
    """Return two 32-bit keys per member: with one, any two seeds would sample the same batches in another order."""
    return torch.tensor([stream.create_generator(seed).integers(2**32, size=2).tolist() for seed in seeds])


class CounterRng:
    """The generator of one step. Every result has a leading member axis, and every call advances the counter."""

    def __init__(self, keys: Tensor, step: Tensor | int) -> None:
        self._keys, self._step, self._counter = keys, step, 0

    @cached_property
    def _step_key(self) -> Tensor:
        return hash_words(self._keys[:, :1] ^ self._step)

    def _generate_bits(self, shape: Sequence[int]) -> Tensor:
        start, self._counter = self._counter, self._counter + math.prod(shape)
        position = torch.arange(start, self._counter, device=self._keys.device)
        return hash_words(hash_words(position ^ self._keys[:, 1:]) ^ self._step_key).view(-1, *shape)

    def sample_integers(self, upper_bounds: Tensor, count: int) -> Tensor:
        """Sample `count` integers in [0, upper bound) for each member; `upper_bounds` is (members, 1)."""
        return self._generate_bits((count,)) * upper_bounds >> 32

    def sample_uniform(self, *shape: int) -> Tensor:
        """Uniform on the open interval (-1, 1)."""
        odd = (self._generate_bits(shape) >> 8) | 1
        return odd.float() * 2.0**-23 - 1

    def sample_normal(self, *shape: int) -> Tensor:
        return self.sample_uniform(*shape).erfinv() * math.sqrt(2)
