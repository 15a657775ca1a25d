"""The tables of docs/detection.md, from the records."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import binomtest, bootstrap

from benchmarks.detection.attacks import STATE_NOISE
from benchmarks.detection.baselines import BASELINES
from benchmarks.detection.defects import MIN_RECALL
from benchmarks.detection.trials import Record, select_records

MAX_FALSE_FRACTION = 0.002
TOOLS = ("audit", *BASELINES)
Rows = list[list[Any]]  # the first row is the header


def render_tables(records: Sequence[Record]) -> dict[str, str]:
    """Return Markdown by table name, for the parts that have records."""
    builders = {
        "kinds": ("defects", lambda part: build_defect_table(part, "kind")),
        "systems": ("defects", lambda part: build_defect_table(part, "data")),
        "baselines": ("defects", build_baseline_table),
        "misses": ("defects", build_miss_table),
        "clean": ("clean", build_clean_table),
        "alarms": ("clean", build_alarm_table),
        "attacks": ("attacks", build_attack_table),
        "noise": ("noise", lambda _: build_noise_table(records)),
        "timing": ("timing", build_timing_table),
    }
    tables = {}
    for name, (part, build_table) in builders.items():
        if selected := [record for record in select_records(records, part=part) if "skipped" not in record]:
            header, *rows = build_table(selected)
            lines = (
                " | ".join(str(cell).replace("|", "\\|") for cell in row)
                for row in (header, ["---"] * len(header), *rows)
            )
            tables[name] = "".join(f"| {line} |\n" for line in lines) if rows else "None.\n"
    return tables


def replace_tables(page: Path, tables: dict[str, str]) -> None:
    """Each table is between the comments `<!-- NAME -->` and `<!-- end -->`."""
    pattern = re.compile(r"(<!-- (\w+) -->\n)(.*?)(<!-- end -->)", re.S)
    page.write_text(pattern.sub(lambda match: match[1] + tables.get(match[2], match[3]) + match[4], page.read_text()))


def build_defect_table(records: Sequence[Record], key: str) -> Rows:
    rows = [
        [
            key.replace("data", "system"),
            "found",
            "with the exact kind",
            "false flags",
            "true rows harmed",
            "error removed",
        ]
    ]
    for name, group in (_group_records(records, lambda record: record["trial"][key]) | {"all": records}).items():
        removed = _collect_values(group, "repair", "error_removed")
        rows.append([
            name,
            format_proportion([record.get("miss", "error") is None for record in group]),
            sum(record.get("has_exact_kind", False) for record in group),
            _format_mean_fraction(_collect_values(group, "grades", "audit", "false_fraction")),
            _format_mean_fraction(_collect_values(group, "repair", "damaged_fraction")),
            f"{np.median(removed):.0%}" if removed else "-",
        ])  # fmt: skip
    return rows


def build_baseline_table(records: Sequence[Record]) -> Rows:
    rows = [["tool", "80% of the rows flagged", "and at most 0.2% false flags", "false flags", "median AUROC"]]
    for tool in TOOLS:
        grades = [record.get("grades", {}).get(tool, {"recall": 0}) for record in records]
        found = [grade["recall"] >= MIN_RECALL for grade in grades]
        precise = [
            is_found and grade["false_fraction"] <= MAX_FALSE_FRACTION
            for is_found, grade in zip(found, grades, strict=True)
        ]
        false_flags = _format_mean_fraction(_collect_values(grades, "false_fraction"))
        auroc = _format_number(np.median(_collect_values(grades, "auroc") or np.nan), ".3f")
        rows.append([tool, format_proportion(found), format_proportion(precise), false_flags, auroc])
    return rows


def build_miss_table(records: Sequence[Record]) -> Rows:
    rows = []
    for record in records:
        trial, fault, repair = record["trial"], record.get("fault"), record.get("repair", {})
        problems = [record.get("error"), record.get("miss"), "`clean` refused" * ("refusal" in repair)]
        if repair.get("damaged_fraction", 0) > MAX_FALSE_FRACTION:
            problems.append(f"{repair['damaged_fraction']:.1%} true rows harmed")
        if any(problems):
            variant = "{variant}, {field}, {scope}".format(**fault) if fault else "-"
            rows.append([trial["kind"], variant, f"{trial['data']} {trial['seed']}", "; ".join(filter(None, problems))])
    return [["kind", "variant, field, scope", "system, seed", "outcome"], *sorted(rows)]


def build_clean_table(records: Sequence[Record]) -> Rows:
    rows = [
        ["clean data", "no error", "with a warning", "changed by `clean`", *(f"{name}: no flag" for name in BASELINES)]
    ]
    for name, group in (_group_records(records, lambda record: record["trial"]["group"]) | {"all": records}).items():
        rows.append([
            name,
            format_proportion(["error" not in record and not _list_findings(record, "error") for record in group]),
            sum(bool(_list_findings(record, "warning")) for record in group),
            np.count_nonzero(_collect_values(group, "repair", "damaged_fraction")),
            *(_collect_values(group, "grades", tool, "false_fraction").count(0) for tool in BASELINES),
        ])  # fmt: skip
    return rows


def build_alarm_table(records: Sequence[Record]) -> Rows:
    rows = [["input", "seed", "outcome"]]
    for record in records:
        outcomes = [
            f"`{each['kind']}` in {each['row_count']:,} of {record['rows']:,} rows"
            for each in _list_findings(record, "error")
        ]
        if outcomes or record.get("verdict") != "nothing found":
            outcome = "; ".join(outcomes) or record.get("error") or record["verdict"]
            rows.append(["{group}: {data}".format(**record["trial"]), record["trial"]["seed"], outcome])
    return rows


def build_attack_table(records: Sequence[Record]) -> Rows:
    def format_cell(group: Sequence[Record]) -> str:
        if not _collect_values(group, "grades"):
            return "failed" if group else "-"
        precision, recall, auroc = (
            _compute_mean(group, "grades", "audit", key) for key in ("precision", "recall", "auroc")
        )
        control = _format_number(_compute_mean(group, "control_auroc"), ".2f")
        return f"{_format_number(precision, '.2f')} / {recall:.2f}; {auroc:.3f}" + f" ({control})" * (control != "-")

    names = list(_group_records(records, lambda record: record["trial"]["data"]))
    rows = [["attack", *names, *(f"{tool}, mean AUROC" for tool in BASELINES)]]
    for label, group in _group_records(records, lambda record: record["trial"]["attack"]).items():
        baselines = (_format_number(_compute_mean(group, "grades", tool, "auroc"), ".3f") for tool in BASELINES)
        rows.append([label, *(format_cell(select_records(group, data=name)) for name in names), *baselines])
    return rows


def build_noise_table(records: Sequence[Record]) -> Rows:
    selected = select_records(records, part="noise") + select_records(records, part="attacks", attack=STATE_NOISE)
    columns = {
        "precision": (("grades", "audit", "precision"), ".2f"),
        "recall": (("grades", "audit", "recall"), ".2f"),
        "error removed": (("repair", "error_removed"), ".1%"),
        "rows dropped": (("repair", "dropped_fraction"), ".2%"),
        "true rows harmed": (("repair", "damaged_fraction"), ".2%"),
    }
    return [["data", *columns]] + [
        [name, *(_format_number(_compute_mean(group, *keys), spec) for keys, spec in columns.values())]
        for name, group in _group_records(selected, lambda record: record["trial"]["data"]).items()
    ]


def build_timing_table(records: Sequence[Record]) -> Rows:
    rows = [["rows", "episodes", "observation columns", "`audit`", "`clean`, with its audit", "verdict"]]
    for shape, group in _group_records(records, lambda record: tuple(record["trial"]["shape"])).items():
        seconds = (_format_number(_compute_mean(group, key), ".1f") for key in ("audit_seconds", "clean_seconds"))
        rows.append([*(f"{count:,}" for count in shape), *seconds, group[0].get("verdict", "failed")])
    return rows


def format_proportion(outcomes: Sequence[bool]) -> str:
    """With Wilson's 95% interval."""
    low, high = binomtest(sum(outcomes), len(outcomes)).proportion_ci(method="wilson")
    return f"{sum(outcomes)} of {len(outcomes)}, {np.mean(outcomes):.0%} [{100 * low:.0f}, {100 * high:.0f}]"


def _format_mean_fraction(values: Sequence[float]) -> str:
    """With a 95% percentile bootstrap interval over trials, if they differ."""
    if len(set(values)) < 2:
        return f"{values[0]:.2%}" if values else "-"
    low, high = bootstrap((values,), np.mean, method="percentile", rng=0).confidence_interval
    return f"{np.mean(values):.2%} [{100 * low:.2f}, {100 * high:.2f}]"


def _format_number(value: float, spec: str) -> str:
    return "-" if np.isnan(value) else format(value, spec)


def _list_findings(record: Record, severity: str) -> list[Record]:
    return [finding for finding in record.get("findings", ()) if finding["severity"] == severity]


def _group_records(records: Iterable[Record], get_key: Callable[[Record], Any]) -> dict[Any, Sequence[Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[get_key(record)].append(record)
    return dict(groups)


def _collect_values(records: Iterable[Record], *keys: str) -> list[Any]:
    """Return the nested value at `keys` of each record that has one."""
    values = list(records)
    for key in keys:
        values = [value[key] for value in values if value.get(key) is not None]
    return values


def _compute_mean(records: Iterable[Record], *keys: str) -> float:
    return float(np.mean(_collect_values(records, *keys) or np.nan))
