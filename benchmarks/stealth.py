"""Is `global` detected less than `local-greedy`? `python -m benchmarks.stealth` audits both on every built-in dataset.

It adds the audits that docs/results/stealth.csv lacks, and prints the table. Both attacks are deterministic, so the
seed is that of the audit.
"""

import argparse

import msgspec
import numpy as np

import poisonkit
from benchmarks.records import add_rows, read_rows
from poisonkit.audit.metrics import compute_detection_metrics
from poisonkit.data.sources.builtin import BUILTINS
from poisonkit.report.tables import Table, format_markdown

METHODS = ("global", "local-greedy")
SUITES = ("statistical", "spectral", "default")


def measure_dataset(name: str, seed: int) -> None:
    suites = [suite for suite in SUITES if not read_rows("stealth", dataset=name, suite=suite, seed=seed)]
    attacks = {method: poisonkit.generate(name, method=method, rate=0.01, budget=0.5) for method in METHODS if suites}
    for suite in suites:
        control, rows = poisonkit.audit(name, suite=suite, seed=seed), []
        for method, attack in attacks.items():
            audit = poisonkit.audit(attack.dataset, suite=suite, seed=seed)
            trial = {"dataset": name, "attack": method, "suite": suite, "seed": seed}
            verdicts = {"verdict": audit.verdict, "clean_verdict": control.verdict}
            metrics = compute_detection_metrics(audit, attack.truth.touched, control)["combined"]
            rows.append(trial | verdicts | msgspec.structs.asdict(metrics))
        add_rows("stealth", rows)


def format_cell(name: str, suite: str) -> str:
    def format_mean(rows: list[dict[str, str]], key: str) -> str:
        return f"{np.mean([float(row[key]) for row in rows]):.3f}" if all(row[key] for row in rows) else "-"

    rows_by_method = [read_rows("stealth", dataset=name, suite=suite, attack=method) for method in METHODS]
    found = " / ".join(str(sum(row["verdict"] == "found" for row in rows)) for rows in rows_by_method)
    aurocs = " / ".join(format_mean(rows, "auroc") for rows in rows_by_method)
    return f"{aurocs} ({format_mean(rows_by_method[0], 'control_auroc')}); found {found} of {len(rows_by_method[0])}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    for seed in range(parser.parse_args().seeds):
        for name in BUILTINS:
            measure_dataset(name, seed)
    body = [[name, *(format_cell(name, suite) for suite in SUITES)] for name in BUILTINS]
    print(format_markdown(Table("AUROC against global / local-greedy (control)", ["dataset", *SUITES], body)))
