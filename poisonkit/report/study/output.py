"""What a study writes and prints."""

import json
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import msgspec

from poisonkit.filesystem import write_atomically
from poisonkit.report.html import encode_data_uri, render_page
from poisonkit.report.spreadsheets import write_csv
from poisonkit.report.study.budget_plot import plot_drop_over_budgets
from poisonkit.report.study.plots import plot_drop_against_auroc, plot_score_drops
from poisonkit.report.study.tables import build_dataset_tables
from poisonkit.report.tables import escape_markdown, format_latex, format_markdown
from poisonkit.report.terminal import print_line, print_table
from poisonkit.study.summary import StudyEstimate, StudyRun, StudySummary


def write_study(summary: StudySummary, directory: Path) -> None:
    write_csv(directory / "results.csv", [_build_run_row(summary, run, directory) for run in summary.runs])
    audits = [
        {key: value for key, value in audit.items() if key != "grades"} | {"detector": detector, **grades}
        for audit in msgspec.to_builtins(summary.audits)
        for detector, grades in audit["grades"].items()
    ]
    write_csv(directory / "audits.csv", audits)

    sections = []
    for dataset in summary.datasets:
        figures = {
            "Drops with intervals": plot_score_drops(dataset),
            "Harm against detectability": plot_drop_against_auroc(dataset),
            "Harm and detection over budgets": plot_drop_over_budgets(dataset, summary.attacks),
        }
        images = {f"{title}, on {dataset.name}": encode_data_uri(figure) for title, figure in figures.items() if figure}
        sections.append((build_dataset_tables(summary, dataset), images))
    tables = [table for tables, _ in sections for table in tables]
    texts = {
        "tables.md": "\n".join([f"# {escape_markdown(summary.title)}\n", *map(format_markdown, tables)]),
        "tables.tex": "\n".join([r"% Needs \usepackage{booktabs}.", *map(format_latex, tables)]),
        "report.html": render_page("study.html", title=summary.title, sections=sections),
    }
    for name, text in texts.items():
        with write_atomically(directory / name) as temporary:
            temporary.write_text(text, encoding="utf-8", errors="backslashreplace")


def print_study(document: Mapping[str, Any]) -> None:
    """`document` is what `poisonkit.study` returns."""
    summary = msgspec.convert(document, StudySummary)
    for dataset in summary.datasets:
        for table in build_dataset_tables(summary, dataset):
            print_line(table.title, "bold")
            print_table(table.headers, table.rows)
            for note in table.notes:
                print_line(note, "dim")
            print_line()
    print_line(f"results.csv, audits.csv, tables.md, tables.tex and report.html are in {summary.out}")


def print_estimate(document: Mapping[str, Any]) -> None:
    """`document` is what a dry run returns."""
    estimate = msgspec.convert(document, StudyEstimate)
    print_line(estimate.title, "bold")
    print_line(
        f"{estimate.runs:,} runs, of which {estimate.runs_left:,} are left; at most {estimate.audits_left:,} audits."
    )
    print_line(
        f"About {timedelta(seconds=round(estimate.seconds))} on this machine's {estimate.device}, excluding data "
        "generation and critic training. The estimate assumes default networks and the default audit suite."
    )


def _build_run_row(summary: StudySummary, run: StudyRun, directory: Path) -> dict[str, Any]:
    row = run.to_document() | {
        "sam_on": ",".join(run.sam_on),
        "settings": json.dumps(run.settings),
        "attack_settings": json.dumps(summary.attacks.get(run.attack, {})),
        "policy": run.policy and Path(run.policy).relative_to(directory).as_posix(),
    }
    if summary.defences:
        row["defence_settings"] = json.dumps(summary.defences.get(run.defence, {}))
    return row
