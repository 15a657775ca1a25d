"""The text of a finding, for the terminal and the HTML page."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from poisonkit.audit.results import AuditReport, FindingSummary
from poisonkit.report.terminal import print_key_values, print_line
from poisonkit.text import format_count

MAX_PRINTED_FINDINGS = 10
MAX_LISTED_COLUMNS = 4
MAX_LISTED_RANGES = 6  # of rows or episodes
SEVERITY_STYLES = {"error": "bold red", "warning": "bold yellow"}


def format_title(finding: FindingSummary) -> str:
    columns = finding.columns
    if len(columns) > MAX_LISTED_COLUMNS:
        columns = [*columns[: MAX_LISTED_COLUMNS - 1], f"and {len(columns) - MAX_LISTED_COLUMNS + 1:,} more"]
    location = ", ".join(columns) or finding.field
    return finding.kind + (f" in {location}" if location else "")


def list_details(finding: FindingSummary, report: AuditReport) -> Iterator[tuple[str, str]]:
    if report.episode_count > 1:
        yield "episodes", _format_episodes(finding.episodes, report)
    ranges = [f"{first}-{last}" if last > first else str(first) for first, last in finding.row_ranges]
    yield "rows", _format_items(ranges, finding.row_count, report.rows)
    if finding.evidence:
        items = finding.evidence.items()
        yield "evidence", ", ".join(f"{name.replace('_', ' ')} = {_format_value(value)}" for name, value in items)
    yield "repair", finding.repair
    yield from (("note", note) for note in finding.notes)


def print_findings(report: AuditReport) -> None:
    findings = report.findings
    for number, finding in enumerate(findings[:MAX_PRINTED_FINDINGS], 1):
        print_line()
        print_line(f"{number}. {finding.severity}: {format_title(finding)}", SEVERITY_STYLES[finding.severity])
        print_line(f"   {finding.message}")
        print_key_values((f"   {name}", value) for name, value in list_details(finding, report))
    if len(findings) > MAX_PRINTED_FINDINGS:
        print_line(f"--json lists the other {format_count(len(findings) - MAX_PRINTED_FINDINGS, 'finding')}.", "dim")


def _format_value(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.3g}"


def _format_episodes(episodes: Sequence[int], report: AuditReport) -> str:
    if report.episode_names:
        return _format_items([report.episode_names[index] for index in episodes], len(episodes), report.episode_count)
    ranges = []
    for _, pairs in groupby(enumerate(episodes), key=lambda pair: pair[1] - pair[0]):
        run = [str(episode) for _, episode in pairs]
        ranges += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else run
    return _format_items(ranges, len(episodes), report.episode_count)


def _format_items(labels: Sequence[str], count: int, total_count: int) -> str:
    if count == total_count:
        return f"all {total_count:,}"
    ellipsis = ", ..." * (len(labels) > MAX_LISTED_RANGES)
    return f"{', '.join(labels[:MAX_LISTED_RANGES])}{ellipsis} ({count:,} of {total_count:,})"
