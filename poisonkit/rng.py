"""Independent random streams, so that one seed gives the attacker, auditor and victim independent samples."""

from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    VICTIM = 1
    CRITIC = 2
    ATTACK = 3
    AUDIT = 4
    ACTING = 5
    SURFACE = 6

    def create_generator(self, seed: int, *purpose: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(self.value, *purpose)))
