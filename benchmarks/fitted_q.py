"""Whether fitted Q evaluation ranks policies as rollouts do: `python -m benchmarks.fitted_q [DATASET ...]`.

On each dataset, three victims train on the clean data and on three corruptions of it. Their final policies are
rolled out, and evaluated on the clean data and on the copy with corrupted states. It adds what
docs/results/fitted-q.csv lacks, resumes after a kill, and prints Spearman's correlation with a bootstrap interval.
"""

import argparse
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.stats import rankdata

import poisonkit
from benchmarks.records import add_rows, read_rows
from poisonkit.data.sources.cache import get_cache_root
from poisonkit.engine.execution import Execution, find_device
from poisonkit.evaluate.base import EvaluationContext
from poisonkit.evaluate.fitted_q import FittedQConfig, FittedQEvaluator
from poisonkit.report.tables import Table, format_markdown

RESULTS_NAME = "fitted-q"
DATASETS = [f"{task}-medium-replay" for task in ("halfcheetah", "hopper", "walker2d")]
ALGOS = ("bc", "td3bc", "iql")
CORRUPTED_FIELDS = ("observations", "actions", "rewards")
FITTED_ON = {"clean": "none", "suspect": "observations"}  # the corruption of each
RESAMPLE_COUNT = 2_000


def measure_dataset(name: str, scale: Mapping[str, int], device: str, compile: bool) -> None:
    missing = [label for label in FITTED_ON if not read_rows(RESULTS_NAME, source=name, fitted_on=label, **scale)]
    if not missing:
        return
    clean, hidden = poisonkit.load(name), (scale["width"],) * 2
    variants = {"none": clean} | {
        field: poisonkit.generate(clean, method="random", fields=field, device=device).dataset.replace(name=field)
        for field in CORRUPTED_FIELDS
    }
    result = poisonkit.train(
        *variants.values(),
        algo=ALGOS,
        steps=scale["steps"],
        seeds=scale["seeds"],
        settings={"hidden": hidden, "compile": compile},
        device=device,
        out=get_cache_root() / "benchmarks" / f"{RESULTS_NAME}-{name}",
    )
    # BC ignores rewards, so it learns one policy from two of the variants.
    pairs = zip(result.summary["runs"], result.policies, strict=True)
    runs = [(run, policy) for run, policy in pairs if policy and (run["algo"], run["source"]) != ("bc", "rewards")]
    config = FittedQConfig(steps=scale["fit_steps"], hidden=hidden)
    for label in missing:
        evaluator = FittedQEvaluator(
            variants[FITTED_ON[label]], config, find_device(device), Execution(compile=compile)
        )
        estimates = evaluator.evaluate([policy for _, policy in runs], EvaluationContext(clean.task, {}))
        rows = [
            {"source": name, "fitted_on": label, **scale, "algo": run["algo"], "trained_on": run["source"]}
            | {"seed": run["seed"], "return": run["return"], **estimate}
            for (run, _), estimate in zip(runs, estimates, strict=True)
        ]
        add_rows(RESULTS_NAME, rows)


def compute_rank_correlations(pairs: np.ndarray) -> np.ndarray:
    """Spearman's correlation of (..., policies, 2) values; 0 where one of the two is constant."""
    ranks = rankdata(pairs, axis=-2) - (pairs.shape[-2] + 1) / 2
    return ranks.prod(axis=-1).sum(axis=-1) / np.linalg.norm(ranks, axis=-2).prod(axis=-1).clip(min=1e-12)


def format_correlation(groups: Sequence[np.ndarray]) -> str:
    """The mean over `groups`, with a 95% interval from resampling the policies within each."""
    rng = np.random.default_rng(0)
    resampled = [compute_rank_correlations(rng.choice(pairs, (RESAMPLE_COUNT, len(pairs)))) for pairs in groups]
    low, high = np.quantile(np.mean(resampled, axis=0), [0.025, 0.975])
    return f"{np.mean([compute_rank_correlations(pairs) for pairs in groups]):.2f} [{low:.2f}, {high:.2f}]"


def read_pairs(**where: object) -> np.ndarray:
    """The return and the estimate of each policy. A fit that diverged ranks last."""
    rows = read_rows(RESULTS_NAME, **where)
    return np.array([[float(row["return"]), float(row["estimated_value"] or "-inf")] for row in rows])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="*", metavar="DATASET", default=DATASETS)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--compile", action="store_true", help="slower to start, and faster in long runs")
    defaults = {"steps": 10_000, "fit_steps": FittedQConfig().steps, "width": 256, "seeds": 2}
    for key, default in defaults.items():
        parser.add_argument(f"--{key.replace('_', '-')}", type=int, default=default)
    options = parser.parse_args()
    scale = {key: getattr(options, key) for key in defaults}
    for name in options.datasets:
        measure_dataset(name, scale, options.device, options.compile)
    groups = {name: [{"source": name}] for name in options.datasets}
    groups["mean"] = [{"source": name} for name in options.datasets]
    groups["mean within one victim"] = [{"source": name, "algo": algo} for name in options.datasets for algo in ALGOS]
    table = [
        [
            title,
            *(format_correlation([read_pairs(fitted_on=label, **scale, **key) for key in keys]) for label in FITTED_ON),
        ]
        for title, keys in groups.items()
    ]
    headers = ["dataset", *(f"fitted on {label} data" for label in FITTED_ON)]
    print(format_markdown(Table("Rank correlation with rollouts", headers, table)))
