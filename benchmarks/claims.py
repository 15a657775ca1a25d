"""Run studies of docs/results.md, and write each one's runs to docs/results/STUDY.csv. It resumes after a kill."""

import argparse
import shutil
from pathlib import Path

import poisonkit
from benchmarks.records import RESULTS
from poisonkit.data.sources.cache import get_cache_root
from poisonkit.report.study.output import print_study

STUDIES = {path.stem: path for path in sorted(Path(__file__).with_name("studies").glob("*.toml"))}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="+", choices=STUDIES)
    output_directory = get_cache_root() / "benchmarks" / "claims"  # shared, so that no run is trained twice
    for name in parser.parse_args().studies:
        summary = poisonkit.study(STUDIES[name], out=output_directory)
        print_study(summary)
        shutil.copyfile(output_directory / "results.csv", RESULTS / f"{name}.csv")
        if summary["audits"]:
            shutil.copyfile(output_directory / "audits.csv", RESULTS / f"{name}-audits.csv")
