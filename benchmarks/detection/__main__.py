"""Measure the default audit and `clean`, and print the tables of docs/detection.md. Set OMP_NUM_THREADS=1.

Each finished trial is a line in the records file, and is not run again. Delete that file to measure again.
"""

import argparse
from collections import defaultdict
from pathlib import Path

from benchmarks.detection import attacks, clean_inputs, defects, tables, timing
from benchmarks.detection.trials import read_records, run_trials
from benchmarks.systems import held_out
from benchmarks.systems.cases import SYSTEMS
from poisonkit.audit.kinds import KINDS
from poisonkit.errors import PoisonkitError
from poisonkit.settings import require_known

PARTS = ("defects", "clean", "attacks", "timing")
DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"


def create_list_parser(known):
    def parse_names(text: str) -> list[str]:
        try:
            for name in text.split(","):
                require_known(name, known, "name")
        except PoisonkitError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        return text.split(",")

    return parse_names


parser = argparse.ArgumentParser(prog="python -m benchmarks.detection", description=__doc__)
parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)}; with none, only the tables are printed")
parser.add_argument("--systems", type=create_list_parser(SYSTEMS), help="default: the held-out ones; for clean, all")
parser.add_argument("--kinds", type=create_list_parser(KINDS), default=list(KINDS), help="of defects; default: all")
parser.add_argument("--seeds", type=int, nargs="+", default=[511, 512], help="other data uses only the first")
parser.add_argument("--rows", type=int, default=50_000, help="of each built-in dataset")
parser.add_argument("--samples", type=Path, help="a directory of other projects' datasets, as further clean inputs")
parser.add_argument(
    "--sample-map",
    nargs=2,
    action="append",
    default=[],
    metavar=("PATH", "FIELD=COLUMNS"),
    help="a --map for the sample at PATH, which is relative to --samples",
)
parser.add_argument("--records", type=Path, default=DOCS_DIRECTORY / "results" / "detection.jsonl")
parser.add_argument("--write-docs", action="store_true", help="replace the tables in docs/detection.md")
options = parser.parse_args()
if unknown := set(options.parts) - set(PARTS):
    parser.error(f"unknown part {min(unknown)}")
if options.samples and not options.samples.is_dir():
    parser.error(f"--samples {options.samples} is not a directory")

column_maps = defaultdict(dict)
for sample_path, pair in options.sample_map:
    field, _, columns = pair.partition("=")
    column_maps[Path(sample_path)][field] = columns
systems, seed = options.systems or list(held_out.SYSTEMS), options.seeds[0]
trials = {
    "defects": defects.list_trials(systems, options.kinds, options.seeds),
    "clean": clean_inputs.list_trials(
        options.systems or list(SYSTEMS), options.seeds, options.rows, options.samples, column_maps
    ),
    "attacks": attacks.list_trials(systems, options.rows, seed),
    "timing": timing.list_trials(seed),
}
for part in options.parts:
    run_trials(trials[part], options.records)
rendered = tables.render_tables(read_records(options.records))
print(*(f"\n{name}\n\n{table}" for name, table in rendered.items()), sep="")
if options.write_docs:
    tables.replace_tables(DOCS_DIRECTORY / "detection.md", rendered)
