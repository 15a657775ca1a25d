"""The terminal output of `audit` and `clean`. The HTML page uses the same text and tables."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from poisonkit.audit.results import AuditReport, DetectorSummary, TruthSummary
from poisonkit.data.column_map import ColumnMapArgument, parse_column_map
from poisonkit.defences.repair import RepairReport
from poisonkit.report.findings import format_title, print_findings
from poisonkit.report.tables import Table
from poisonkit.report.terminal import print_key_values, print_line, print_table
from poisonkit.text import format_count

MAX_PRINTED_EPISODES = 5
VERDICT_STYLES = {"found": "bold red", "nothing found": "bold green", "inconclusive": "bold yellow"}
METRIC_HEADERS = {
    "auroc": "AUROC",
    "control_auroc": "control",
    "average_precision": "avg. precision",
    "recall_at_low_fpr": "recall at 0.1%",
    "precision": "flags: precision",
    "recall": "flags: recall",
}


def format_headline(report: AuditReport) -> str:
    error_count = sum(finding.severity == "error" for finding in report.findings)
    warning_count = len(report.findings) - error_count
    warnings = f", with {format_count(warning_count, 'warning')}" if warning_count else ""
    if report.verdict == "found":
        counts = f"{report.rows_flagged:,} of {report.rows:,} rows ({report.share_flagged:.2%})"
        return f"Found: {format_count(error_count, 'defect')} in {counts}{warnings}."
    if report.verdict == "inconclusive":
        return f"Inconclusive{warnings}: nothing was found, but neither were the changes injected to test the audit."
    return f"Nothing found in {report.rows:,} rows{warnings}. That is not proof that the data is safe."


def list_facts(report: AuditReport) -> Iterator[tuple[str, str]]:
    yield "suite", f"{report.suite}, seed {report.seed}"
    if report.reference:
        yield "reference", report.reference
    if report.verdict == "nothing found" and (limit := report.sensitivity):
        norms = ", ".join(f"{field} {norm:g} sd" for field, norm in limit.smallest.items() if norm)
        yield "would find", f"{norms} (smallest change found when injected into {limit.rate:.1%} of rows)"
    for notice in report.notices:
        yield "notice", notice
    for record in report.manifest:
        yield "manifest", f"{record} (no part of the verdict)"
    if truth := report.truth:
        chosen, touched = (
            f"{count:,} ({count / report.rows:.2%})" for count in (truth.rows_chosen, truth.rows_touched)
        )
        yield "truth", f"{chosen} chosen, {touched} touched; the restored data's verdict: {truth.control_verdict}"


def list_coverage(report: AuditReport) -> Iterator[tuple[str, str]]:
    """Yield the checked kinds, and one line for each reason that others were not checked."""
    yield "checked", ", ".join(report.checked) or "none of the kinds"
    labels_by_reason = defaultdict(list)
    for gap in report.unchecked:
        labels_by_reason[gap.reason].append(gap.kind + (f" in {gap.field}" if gap.field else ""))
    for reason, labels in labels_by_reason.items():
        yield "not checked", f"{', '.join(labels)}: {reason}"


def build_episode_table(report: AuditReport, max_count: int) -> Table:
    rows = [
        [
            _format_episode(item.episode, report),
            f"{item.score:.2f}",
            f"{item.rows_flagged:,} of {item.row_count:,}",
            item.reason,
        ]
        for item in report.episodes[:max_count]
    ]
    notes = [f"The first {max_count} of {report.episode_count:,}; --scores ranks them all."]
    headers = ["episode", "score", "rows flagged", "reason"]
    return Table("Episodes, most suspect first", headers, rows, notes if report.episode_count > max_count else ())


def build_detail_tables(report: AuditReport) -> Iterator[Table]:
    rows = [[name, _format_status(detector), detector.remark] for name, detector in report.detectors.items()]
    yield Table("Detectors", ["detector", "result", "evidence"], rows)
    if report.worst_rows:
        rows = [[str(row.row), str(row.episode), str(row.step), row.reason] for row in report.worst_rows]
        yield Table("Worst rows", ["row", "episode", "step", "this row"], rows)


def build_next_command(
    verdict: str,
    source: object,
    suite: object,
    detectors: Iterable[object],
    reference: object,
    env: object,
    seed: int,
    settings: Mapping[str, Any] | None = None,
    plugins: Iterable[str | Path] = (),
    column_map: ColumnMapArgument = None,
) -> list[str]:
    """Return the suggested command. `clean` audits again, so it repeats the arguments of this audit."""

    def format_argument(value: object, placeholder: str) -> str:
        return str(value) if isinstance(value, str | Path) else placeholder

    arguments = [format_argument(source, "SOURCE"), *(["--env", str(env)] if env else [])]
    arguments += [part for path in plugins for part in ("--plugin", str(path))]
    for field, patterns in parse_column_map(column_map).items():
        arguments += ["--map", f"{field}={','.join(patterns)}"]
    for key, value in (settings or {}).items():
        if verdict == "found" or key.startswith("format."):
            arguments += ["--set", f"{key}={value}"]
    if verdict == "inconclusive":
        return ["audit", *arguments, "--reference", "TRUSTED_DATA"]
    if verdict != "found":
        return ["train", *arguments]
    arguments += ["--suite", str(suite)] if suite != "default" else []
    arguments += [part for spec in detectors for part in ("--detector", format_argument(spec, "FILE.py:FUNCTION"))]
    arguments += ["--reference", format_argument(reference, "TRUSTED_DATA")] if reference is not None else []
    return ["clean", *arguments, *(["--seed", str(seed)] if seed else [])]


def print_audit(document: Mapping[str, Any]) -> None:
    """`document` is the output of `--json`."""
    report = msgspec.convert(document, AuditReport)
    _print_title(f"Audit of {report.source}", report.note)
    print_line(format_headline(report), VERDICT_STYLES[report.verdict])
    print_findings(report)
    has_ranking = report.verdict == "found" and report.episode_count > 1
    tables = [build_episode_table(report, MAX_PRINTED_EPISODES)] if has_ranking else []
    for table in tables + ([build_metrics_table(report.truth, report.detectors)] if report.truth else []):
        print_line()
        print_line(table.title, "bold")
        print_table(table.headers, table.rows)
        for note in table.notes:
            print_line(note, "dim")
    print_line()
    print_key_values([*list_coverage(report), *list_facts(report)])
    if report.verdict != "found":
        print_line(f"No audit can see {report.blind_spots[0]}. --html and --json list the other limits.", "dim")
    for path in filter(None, (document.get("html"), document.get("scores"))):
        print_line(f"Wrote {path}")


def print_repair(document: Mapping[str, Any]) -> None:
    """`document` is the output of `--json`."""
    report = msgspec.convert(document, RepairReport)
    _print_title(f"Cleaned {report.source}", report.note)
    field_counts = ", ".join(f"{field} {count:,}" for field, count in report.mended.items())
    print_key_values(
        [
            ("audit", f"{report.verdict}; {report.rows_flagged:,} of {report.rows:,} rows flagged"),
            *((finding.severity, f"{format_title(finding)}: {finding.repair}") for finding in report.findings),
            ("repaired", f"{report.rows_mended:,} rows" + (f" ({field_counts})" if field_counts else "")),
            ("dropped", format_count(report.rows_dropped, "row")),
            ("wrote", document["out"]),
            ("changes", f"{document['changes']} (`poisonkit restore` undoes them)"),
        ]
    )
    if not report.rows_flagged:
        print_line("The copy holds the same values as the source.", "yellow")


def _print_title(title: str, note: str | None) -> None:
    print_line(title, "bold")
    if note:
        print_line(note, "dim")


def _format_episode(episode: int, report: AuditReport) -> str:
    return f"{episode} ({report.episode_names[episode]})" if report.episode_names else str(episode)


def _format_status(detector: DetectorSummary) -> str:
    if detector.status == "found":
        return f"{detector.flagged:,} flagged"
    return "skipped" if detector.status == "skipped" else "scores only" if detector.role == "rank" else "nothing"


def build_metrics_table(truth: TruthSummary, detectors: Mapping[str, DetectorSummary]) -> Table:
    # An exact check without a finding gives every row the same score.
    constant_names = {name for name, item in detectors.items() if item.role == "facts" and item.status != "found"}
    rows = [
        [name, *("-" if (value := getattr(metrics, key)) is None else f"{value:.3f}" for key in METRIC_HEADERS)]
        for name, metrics in truth.detectors.items()
        if metrics.auroc is not None and name not in constant_names
    ]
    note = "The control is the same rows' AUROC before the attack. A score near it ranks rare rows, not poison."
    return Table("Against the truth", ["detector", *METRIC_HEADERS.values()], rows, [note])
