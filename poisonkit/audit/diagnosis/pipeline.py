"""From a fitted model to the runs that it cannot explain, and the transforms that repair them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np

from poisonkit.audit.diagnosis.acceptance import MIN_DECISIVE_EXCESS, POOLED_SIZE, SEARCH_SIZE, AcceptanceTests
from poisonkit.audit.diagnosis.anomalies import MIN_RUN_LENGTH, Anomaly, list_anomalies
from poisonkit.audit.diagnosis.baseline import MAX_ORDINARY_Z_SCORE, PROBE_SIZE, Baseline
from poisonkit.audit.diagnosis.constants import simplify_transform
from poisonkit.audit.diagnosis.exact_transforms import find_exact_transforms
from poisonkit.audit.diagnosis.gains import MIN_T_STATISTIC, GainEstimator, compute_t_statistic
from poisonkit.audit.diagnosis.model import Model
from poisonkit.audit.diagnosis.regimes import RegimeTest
from poisonkit.audit.diagnosis.search import Search
from poisonkit.audit.diagnosis.shrunk_columns import find_shrunk_columns
from poisonkit.audit.diagnosis.table import Transform
from poisonkit.audit.statistics import select_evenly

MAX_FAILED_SEARCHES = 3  # for each of the two orders of anomalies
MAX_DIAGNOSIS_COUNT = 12
MIN_HELD_OUT_GAIN = 0.5  # nats per row


@dataclass(frozen=True, eq=False)
class Diagnosis:
    transform: Transform
    rows: np.ndarray
    is_precise: bool
    gain: float  # nats per held-out row
    error_ratio: float  # of the logged rows to the repaired ones


class Diagnoser:
    def __init__(
        self,
        model: Model,
        reference_rows: np.ndarray,
        safe_mask: np.ndarray,
        excluded_mask: np.ndarray,
    ) -> None:
        self.model, self._safe_mask = model, safe_mask
        self._data = model.problem.table.data
        self.misfits = model.score_rows()
        self._open_mask = self._data.complete & ~excluded_mask  # rows that no diagnosis explains yet
        self._baseline = Baseline(model, self.misfits, reference_rows)
        self.regimes = RegimeTest(model, self.misfits, reference_rows)
        self._tests = AcceptanceTests(model, self._baseline, self.regimes)
        self._search, self._estimator = Search(model), GainEstimator(model, self.misfits, self._baseline, self.regimes)

    def diagnose_data(self, shrinkage: np.ndarray | None) -> tuple[list[Diagnosis], list[Anomaly]]:
        """Return the accepted transforms, and the anomalies that none of them explains."""
        anomalies = list_anomalies(self.model, self.misfits, self._baseline, self._open_mask)
        diagnoses, tried = list[Diagnosis](), set()
        by_misfit = sorted(anomalies, key=lambda each: -self.misfits[each.rows].mean() * min(len(each.rows), 50) ** 0.5)
        # Gross defects can be each other's neighbours. Weak ones rank below them, and below poorly modelled regions.
        by_excess = sorted(
            (each for each in anomalies if self._safe_mask[each.rows].mean() > 0.8),
            key=lambda each: -each.excess.z_score,
        )
        for order in by_misfit, [each for each in by_excess if each.excess.z_score >= MAX_ORDINARY_Z_SCORE]:
            failure_count = 0
            for anomaly in order:
                if failure_count == MAX_FAILED_SEARCHES or len(diagnoses) == MAX_DIAGNOSIS_COUNT:
                    break
                if anomaly.run in tried or self._open_mask[anomaly.rows].mean() < 0.5:
                    continue
                tried.add(anomaly.run)
                if diagnosis := self._diagnose_run(anomaly.rows[self._open_mask[anomaly.rows]]):
                    diagnoses.append(diagnosis)
                    self._open_mask[diagnosis.rows] = False
                else:
                    failure_count += 1
        matches = chain(
            () if shrinkage is None else find_shrunk_columns(self.model, shrinkage, self.misfits, self._open_mask),
            find_exact_transforms(self.model, self._open_mask & self._safe_mask),
        )
        for match in matches:
            rows = np.flatnonzero(np.isin(self._data.episodes.row_episodes, match.episodes))
            diagnoses.append(Diagnosis(match.transform, rows, match.is_precise, match.gain, match.error_ratio))
            self._open_mask[rows] = False
        unexplained = (self._remove_unsafe_rows(each) for each in anomalies if self._open_mask[each.rows].all())
        return diagnoses, [each for each in unexplained if each]

    def _remove_unsafe_rows(self, anomaly: Anomaly) -> Anomaly | None:
        """A defect that a rule has located is no evidence against the other rows of its run."""
        if len(rows := anomaly.rows[self._safe_mask[anomaly.rows]]) == len(anomaly.rows):
            return anomaly
        if len(rows) < MIN_RUN_LENGTH:
            return None
        return Anomaly(anomaly.run, rows, self._baseline.measure_excess(select_evenly(rows, PROBE_SIZE), len(rows)))

    def _diagnose_run(self, rows: np.ndarray) -> Diagnosis | None:
        selected = select_evenly(rows, 2 * SEARCH_SIZE)
        is_held_out = np.arange(len(selected)) // max(1, len(selected) // 8) % 2 == 1
        is_repaired = partial(self._tests.is_repaired, run_length=len(rows))
        transform = self._search.find_transform(
            selected[~is_held_out], partial(is_repaired, selected[~is_held_out], max_z_score=2)
        )
        gains = self._estimator.compute_gains(selected[is_held_out], transform)
        if gains.mean() < MIN_HELD_OUT_GAIN or compute_t_statistic(gains) < MIN_T_STATISTIC:
            return None
        if not is_repaired(selected[is_held_out], transform) or not self._tests.is_plausible(rows, transform):
            return None
        if self._estimator.compute_gains(select_evenly(self.model.trusted_rows, POOLED_SIZE), transform).mean() > 0:
            return None  # it corrects the model, not these rows
        if not self._tests.is_contradiction(rows, transform):
            return None
        # The first estimate is from one run. All runs that it repairs give the final one.
        if not len(located := self._estimator.locate_rows(transform, self._open_mask, gains.mean())):
            return None
        if not self._tests.has_abrupt_runs(located):
            return None
        pooled = select_evenly(located[self._data.complete[located]], POOLED_SIZE)
        simplified, is_precise = simplify_transform(self.model, pooled, transform)
        if (
            not is_precise
            and self.regimes.is_predictable(rows)
            and not self._baseline.compare_repair(selected, len(rows), simplified)[0] > 2 * MIN_DECISIVE_EXCESS
        ):
            return None
        if simplified is not transform:
            located = self._estimator.locate_rows(transform := simplified, self._open_mask, gains.mean())
        if not len(located) or not self._tests.is_plausible(rows, transform):
            return None
        repaired = self.model.compute_misfits(self.model.gather_repaired(pooled, transform), pooled)
        ratio = np.sqrt(
            np.median(np.expm1(2 * self.misfits[pooled].astype(float))) / max(np.median(np.expm1(2 * repaired)), 0.1)
        )
        if self._tests.is_attributable_to_bias(pooled, transform, ratio):
            return None
        return Diagnosis(transform, located, is_precise, float(gains.mean()), float(ratio))
