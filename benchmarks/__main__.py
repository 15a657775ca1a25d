"""Time poisonkit, and write each part's figures as CSV. Run it on an idle machine."""

import argparse
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import commands, generate, gpu_commands, pgd, plot, reading, rollouts, scaling, training
from benchmarks.measure import Options
from benchmarks.training_cases import CASES, select_cases
from poisonkit.engine.execution import find_device
from poisonkit.report.spreadsheets import write_csv

MODULES = training, generate, pgd, rollouts, commands, scaling, reading, gpu_commands
PARTS = {module.__name__.split(".")[1]: module for module in MODULES}


def parse_python(text: str) -> str:
    if not shutil.which(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not an executable")
    return text


def make_checkout_parser(subdirectory: str) -> Callable[[str], Path]:
    def parse_checkout(text: str) -> Path:
        if not Path(text, subdirectory).is_dir():
            raise argparse.ArgumentTypeError(f"{text!r} has no directory {subdirectory!r}")
        return Path(text)

    return parse_checkout


def add_case_filter(flag: str, field: str) -> None:
    choices = {str(getattr(case, field)): getattr(case, field) for case in CASES}

    def parse_values(text: str) -> list[Any]:
        if unknown := set(text.split(",")) - set(choices):
            raise argparse.ArgumentTypeError(f"{min(unknown)!r} is not one of {','.join(choices)}")
        return [choices[value] for value in text.split(",")]

    group.add_argument(flag, type=parse_values, help=f"some of {','.join(choices)}; default: all")


parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)}; default: all")
parser.add_argument("--device", default="auto")
parser.add_argument("--seconds", type=float, default=4, help="for which each steady rate is measured")
parser.add_argument("--out", type=Path, default=Path("docs"), help="gets results/ and figures/")
group = parser.add_argument_group("training")
group.add_argument("--d3rlpy", type=parse_python, help="the Python of an environment that has d3rlpy")
group.add_argument("--unifloral", type=make_checkout_parser("algorithms"), help="a checkout of Unifloral")
group.add_argument("--jax-corl", type=make_checkout_parser("algos"), help="a checkout of JAX-CORL")
group.add_argument(
    "--jax-python",
    type=parse_python,
    default=Options.jax_python,
    help="the Python of an environment that has jax, flax, optax, distrax and tqdm; default: this one",
)
add_case_filter("--algos", "algo")
add_case_filter("--members", "members")
add_case_filter("--variants", "variant")
group.add_argument(
    "--serial",
    action="store_true",
    help="start one process at a time and keep one case in memory, as on a CPU; by default a GPU starts all at once",
)
group.add_argument(
    "--timeout", type=float, default=Options.timeout, help="seconds after which a process that does not reply fails"
)
arguments = vars(parser.parse_args())
parts, output_directory = arguments.pop("parts") or PARTS, arguments.pop("out")
if unknown := set(parts) - set(PARTS):
    parser.error(f"unknown part {min(unknown)}")
options = Options(**arguments | {"device": find_device(arguments["device"])})
if not select_cases(options):
    parser.error("no case matches --algos, --members and --variants together")

for subdirectory in ("results", "figures"):
    (output_directory / subdirectory).mkdir(parents=True, exist_ok=True)
failure_count = 0
for name in parts:
    rows = []
    for row in PARTS[name].run_benchmark(options):
        rows.append({key: float(f"{value:.4g}") if isinstance(value, float) else value for key, value in row.items()})
        print(name, *(f"{key}={value}" for key, value in rows[-1].items() if value is not None), flush=True)
        write_csv(output_directory / "results" / f"speed-{name}-{options.device.type}.csv", rows)
        failure_count += bool(row.get("errors"))
    if name == "training":
        plot.plot_training_ratios(rows, output_directory / "figures" / f"speed-{options.device.type}.png")
if failure_count:
    sys.exit(f"A process failed in {failure_count} of the cases: see the column `errors`.")
