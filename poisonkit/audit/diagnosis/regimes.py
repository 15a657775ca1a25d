"""Tells a defect from a rare regime, such as a goal bonus or a contact, that the smooth model cannot represent."""

from typing import Any

import numpy as np

from poisonkit.audit.diagnosis.model import Model
from poisonkit.audit.statistics import select_evenly

MAX_TRAINING_ROWS = 6000
MAX_TESTED_ROWS = 96
MAX_SPLIT_INPUTS = 16
TREE_COUNT = 12
MIN_PREDICTED_FRACTION = 0.5  # a defect in 40% of the episodes predicts 40% of itself


class RegimeTest:
    """Its trees are fitted on the other folds, including the rows that the model left out."""

    def __init__(self, model: Model, misfits: np.ndarray, reference_rows: np.ndarray) -> None:
        self._model, self._rows = model, reference_rows
        self._targets = {"misfits": misfits, "rewards": model.problem.table.data.rewards}
        self._typical_misfit = np.median(misfits[model.trusted_rows])
        self._forests: dict[tuple[str, int], Any] = {}

    def is_predictable(self, rows: np.ndarray) -> bool:
        """Return whether, in the same context, other episodes have the rewards or the misfit of `rows`."""
        model, misfits = self._model, self._targets["misfits"]
        fold = int(np.bincount(model.folds[rows]).argmax())
        rows = select_evenly(rows[model.folds[rows] == fold], MAX_TESTED_ROWS)
        sample = model.gather_sample(rows)
        inputs = model.problem.compute_inputs(sample)
        if model.problem.target_field == "rewards":
            rewards = self._targets["rewards"][rows]
            errors = np.abs(rewards - model.predict_targets(sample, rows)[:, 0] * model.problem.target_scale)
            agrees = np.abs([tree.predict(inputs) - rewards for tree in self._get_forest("rewards", fold)]) < errors / 2
            if np.average(agrees.mean(axis=0), weights=misfits[rows] + 1e-9) >= MIN_PREDICTED_FRACTION:
                return True
        predicted = self._get_forest("misfits", fold).predict(inputs).mean() - self._typical_misfit
        return bool(predicted >= MIN_PREDICTED_FRACTION * (misfits[rows].mean() - self._typical_misfit))

    def _get_forest(self, target: str, fold: int) -> Any:
        from sklearn.ensemble import ExtraTreesRegressor  # its import takes a second, and clean data rarely needs it

        if (target, fold) not in self._forests:
            rows = select_evenly(self._rows[self._model.folds[self._rows] != fold], MAX_TRAINING_ROWS)
            inputs = self._model.problem.compute_inputs(self._model.gather_sample(rows))
            # With one row in a leaf, a tree's prediction is a reward that was logged in a similar context.
            forest = ExtraTreesRegressor(
                TREE_COUNT,
                min_samples_leaf=1 if target == "rewards" else 5,
                max_features=min(inputs.shape[1], MAX_SPLIT_INPUTS),
                random_state=0,
            )
            self._forests[target, fold] = forest.fit(inputs, self._targets[target][rows])
        return self._forests[target, fold]
