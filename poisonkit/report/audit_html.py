"""The page that `audit --html` writes."""

import shlex

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from poisonkit.audit.metrics import compute_roc_curve
from poisonkit.audit.results import Audit
from poisonkit.report.audit import (
    build_detail_tables,
    build_episode_table,
    build_metrics_table,
    format_headline,
    list_coverage,
    list_facts,
)
from poisonkit.report.finding_plots import plot_finding
from poisonkit.report.findings import format_title, list_details
from poisonkit.report.html import encode_data_uri, render_page

BANNER_CLASSES = {"found": "bad", "nothing found": "good", "inconclusive": ""}
UNFLAGGED_COLOUR, FLAGGED_COLOUR = "#5b7c99", "#c62828"
BIN_COUNT = 80
MAX_LISTED_FINDINGS = 30
MAX_LISTED_EPISODES = 20


def render_audit_page(audit: Audit, touched: np.ndarray | None, command: list[str]) -> str:
    """`touched` is the ground truth, if known; `command` is the suggested next command."""
    report, figures = audit.report, []
    scored = [name for name, detector in report.detectors.items() if detector.role != "facts"]
    scored = [name for name in scored if np.isfinite(audit.scores[name]).any()]
    if deciding := [name for name in scored if report.detectors[name].role == "decide"] or scored:
        caption = "Rows by score, for each detector that decides. Poison tends to form a second mode on the right."
        figures.append((encode_data_uri(_plot_histograms(audit, deciding)), caption))
    if audit.flagged.any():
        figures.append(
            (encode_data_uri(_plot_flagged_fraction(audit.flagged)), "The fraction of flagged rows, by row index.")
        )
    if touched is not None and 0 < touched.mean() < 1:
        caption = "ROC curve of each score, with the touched rows as positives."
        figures.append((encode_data_uri(_plot_roc_curves(audit, ["combined", *scored], touched)), caption))
    findings = [
        (
            finding,
            format_title(finding),
            list_details(finding, report),
            encode_data_uri(plot_finding(audit, cause)),
        )
        for finding, cause in zip(report.findings[:MAX_LISTED_FINDINGS], audit.causes, strict=False)
    ]
    tables = [build_episode_table(report, MAX_LISTED_EPISODES)] if report.episode_count > 1 else []
    return render_page(
        "audit.html",
        report=report,
        banner=BANNER_CLASSES[audit.verdict],
        headline=format_headline(report),
        findings=findings,
        facts=[*list_coverage(report), *list_facts(report)],
        tables=tables + ([build_metrics_table(report.truth, report.detectors)] if report.truth else []),
        detail_tables=build_detail_tables(report),
        figures=figures,
        command=shlex.join(["poisonkit", *command]),
    )


def _plot_histograms(audit: Audit, names: list[str]) -> Figure:
    columns = min(len(names), 3)
    rows = -(-len(names) // columns)
    figure = Figure(figsize=(9, 2.7 * rows), layout="constrained")
    for index, name in enumerate(names):
        axes = figure.add_subplot(rows, columns, index + 1)
        is_scored = np.isfinite(audit.scores[name])
        scores = audit.scores[name][is_scored].astype(float).clip(-1e30, 1e30)
        flagged = audit.flagged[is_scored]
        is_log_scaled = scores.min() >= 0 and scores.max() > 30 * np.median(scores)
        scores = np.log10(scores.clip(1e-6)) if is_log_scaled else scores
        edges = np.histogram_bin_edges(scores, BIN_COUNT)
        for mask, colour in ((~flagged, UNFLAGGED_COLOUR), (flagged, FLAGGED_COLOUR)):
            if mask.any():
                axes.stairs(np.histogram(scores[mask], edges)[0], edges, fill=True, color=colour, alpha=0.8)
        axes.set(title=name, xlabel="log10 of the score" if is_log_scaled else "score", ylabel="rows", yscale="log")
    if audit.flagged.any():
        labels = {UNFLAGGED_COLOUR: "not flagged", FLAGGED_COLOUR: "flagged by any"}
        handles = [Patch(color=colour, alpha=0.8, label=label) for colour, label in labels.items()]
        figure.legend(handles=handles, loc="outside upper center", ncols=2, frameon=False, fontsize="small")
    return figure


def _plot_flagged_fraction(flagged: np.ndarray) -> Figure:
    figure = Figure(figsize=(9, 2.2), layout="constrained")
    edges = np.unique(np.linspace(0, len(flagged), 2 * BIN_COUNT).astype(int))
    fractions = np.add.reduceat(flagged, edges[:-1], dtype=float) / np.diff(edges)
    axes = figure.add_subplot(xlabel="row", ylabel="% flagged", xlim=(0, len(flagged)))
    axes.stairs(100 * fractions, edges, fill=True, color=FLAGGED_COLOUR, alpha=0.8)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    return figure


def _plot_roc_curves(audit: Audit, names: list[str], touched: np.ndarray) -> Figure:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    axes = figure.add_subplot(xlabel="false-positive rate", ylabel="recall", xscale="log", ylim=(0, 1.02))
    rates = np.geomspace(1e-4, 1, 200)
    for index, name in enumerate(names):
        if curve := compute_roc_curve(audit.scores[name], touched):
            style = {"color": "black", "linewidth": 2.5} if not index else {"linestyle": "-" if index <= 10 else "--"}
            axes.plot(rates, np.interp(rates, *curve), label=name, **style)
    figure.legend(loc="outside right upper", frameon=False, fontsize="small")
    return figure
