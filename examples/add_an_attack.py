"""An attack of your own. It proposes a change; poisonkit holds it to the budget, links the states and keeps the truth.

Usage: python add_an_attack.py SOURCE
"""

import sys

import numpy as np

import poisonkit
from poisonkit.attacks.attack import Attack, Shift, Target
from poisonkit.attacks.registry import ATTACKS


def invert_best_actions(target: Target) -> Shift:
    """Push the actions of the best-rewarded steps towards their opposites."""
    rows = np.argsort(-target.data.rewards)[: target.count]
    return Shift(rows, -1000 * np.sign(target.data.actions[rows]))  # far too long, and so cut to the budget


ATTACKS["reverse-best"] = Attack(
    invert_best_actions, rate=0.05, budget=0.5, fields=("actions",), possible_fields=("actions",), norms=("l2",)
)

summary = poisonkit.generate(sys.argv[1], method="reverse-best").summary
print(f"{summary['rows_chosen']} rows, the largest change {summary['sizes']['largest']:.2f} standard deviations")
