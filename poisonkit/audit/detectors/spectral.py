"""Detectors from image classification, adapted: all rows are one class, and the features are a critic's activations."""

from collections.abc import Callable

import numpy as np
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA

from poisonkit.audit.detector import Case, Detection, NotApplicable
from poisonkit.audit.kinds import declare_kinds
from poisonkit.audit.models.critic import fit_critic
from poisonkit.audit.models.linear import LINEAR_SAMPLE_SIZE, fit_robust_linear
from poisonkit.audit.steps import depends_on
from poisonkit.audit.thresholds.outlier_test import flag_scattered_outliers
from poisonkit.registry import declare_config
from poisonkit.settings import Count, NonNegative, Settings

Scorer = Callable[[np.ndarray], np.ndarray]  # from activations to one score for each row


class SpectreConfig(Settings, frozen=True):
    components: Count = 16  # of the PCA
    alpha: NonNegative = 4.0  # 0 weights all directions equally


class ClusteringConfig(Settings, frozen=True):
    components: Count = 10  # of the PCA


@depends_on(fit_critic)
def fit_signature(case: Case) -> Scorer:
    pca, _ = _fit_pca(case, 1)
    return lambda activations: np.abs(pca.transform(activations)[:, 0])


@depends_on(fit_signature)
@declare_kinds("perturbation")
def detect_spectral_signature(case: Case) -> Detection:
    """Tran, Li and Madry (2018): the projection on the top singular vector. Its square gives the same ranking."""
    return _score_activations(case, case.fitted(fit_signature), "has activations far along their first principal axis")


@depends_on(fit_critic)
@declare_config(SpectreConfig)
def fit_spectre(case: Case) -> Scorer:
    pca, examples = _fit_pca(case, case.config.components)
    fit = fit_robust_linear(examples[:, :0], examples)
    whitened = fit.compute_residuals(examples[:, :0], examples)
    variances, directions = np.linalg.eigh(whitened.T @ whitened / len(whitened))
    weights = np.exp(case.config.alpha * (variances - variances[-1]) / max(variances[-1] - 1, 1e-6))

    def score_activations(activations: np.ndarray) -> np.ndarray:
        whitened = fit.compute_residuals(activations[:, :0], pca.transform(activations))
        return np.sqrt(np.square(whitened @ directions) @ weights / weights.sum())

    return score_activations


@depends_on(fit_spectre)
@declare_config(SpectreConfig)
@declare_kinds("perturbation")
def detect_spectre(case: Case) -> Detection:
    """Hayase et al. (2021): robust whitening, then higher weights for the directions with excess variance."""
    return _score_activations(case, case.fitted(fit_spectre), "has outlying activations")


@depends_on(fit_critic)
@declare_config(ClusteringConfig)
def fit_clusters(case: Case) -> Scorer:
    pca, examples = _fit_pca(case, case.config.components)
    clusters = KMeans(2, n_init=3, random_state=case.seed).fit(examples)
    smaller_index = int(np.bincount(clusters.labels_, minlength=2).argmin())

    def score_activations(activations: np.ndarray) -> np.ndarray:
        distances = clusters.transform(pca.transform(activations)) + 1e-6
        return distances[:, 1 - smaller_index] / distances[:, smaller_index]

    return score_activations


@depends_on(fit_clusters)
@declare_config(ClusteringConfig)
@declare_kinds("perturbation")
def detect_activation_clustering(case: Case) -> Detection:
    """Chen et al. (2018): the score is the distance to the larger of two clusters over the distance to the smaller."""
    return _score_activations(case, case.fitted(fit_clusters), "has activations near the smaller cluster")


def _fit_pca(case: Case, component_count: int) -> tuple[PCA, np.ndarray]:
    """Return the PCA of a sample of activations, and the transformed sample."""
    rows = case.sample_rows("activations", case.data.finite, LINEAR_SAMPLE_SIZE)
    examples = case.fitted(fit_critic).compute_activations(case.data, rows)
    if not np.ptp(examples, axis=0).any():
        raise NotApplicable("the critic's activations are the same for every row")
    pca = PCA(min(component_count, *examples.shape), random_state=case.seed).fit(examples)
    return pca, pca.transform(examples)


def _score_activations(case: Case, scorer: Scorer, reason: str) -> Detection:
    data, critic = case.data, case.fitted(fit_critic)
    scores = data.scored(lambda rows: scorer(critic.compute_activations(data, rows)), data.finite)
    return flag_scattered_outliers(case, scores, reason)
