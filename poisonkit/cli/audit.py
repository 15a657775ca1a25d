"""`poisonkit audit`."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from poisonkit.cli import common
from poisonkit.errors import PoisonkitError

SUITE_HELP = "default, thorough, dynamics, statistical, spectral, or a TOML file."
ENV_HELP = "The Gymnasium task that the data comes from. Rows are then also replayed in it."

SuiteOption = Annotated[str, Option(metavar="NAME_OR_TOML", help=SUITE_HELP)]
DetectorsOption = Annotated[
    list[str] | None, Option("--detector", metavar="NAME|FILE.py:FUNCTION", help="Also run this detector; repeatable.")
]
ReferenceOption = Annotated[str | None, Option(metavar="SOURCE", help="Trusted data from the same task.")]


def audit(
    source: common.SourceArgument,
    suite: SuiteOption = "default",
    detectors: DetectorsOption = None,
    reference: ReferenceOption = None,
    truth: Annotated[Path | None, Option(help="A .truth.npz from `generate`, to score the detectors by.")] = None,
    html: Annotated[Path | None, Option(help="Write a self-contained report.")] = None,
    scores: Annotated[Path | None, Option(help="Write every row's scores and flag, as .npz.")] = None,
    settings: common.SetOption = None,
    map_pairs: common.MapOption = None,
    plugin: common.PluginOption = None,
    env: Annotated[str | None, Option(help=ENV_HELP)] = None,
    seed: common.SeedOption = 0,
    device: common.DeviceOption = "auto",
    force: common.ForceOption = False,
    as_json: common.JsonOption = False,
) -> None:
    """Look for defects and poison. Exits with 0 if nothing is found, 1 if something is, and 2 if it cannot tell."""
    from poisonkit.api import audit as api
    from poisonkit.report.audit import build_next_command, print_audit

    pairs, column_map = common.parse_pairs(settings), common.parse_map(map_pairs)
    result = api.audit(
        source,
        suite=suite,
        detectors=detectors or (),
        settings=pairs,
        column_map=column_map,
        plugins=plugin or (),
        reference=reference,
        truth=truth,
        env=env,
        seed=seed,
        device=device,
        html=html,
        scores=scores,
        force=force,
    )
    document = result.summary | {"html": html and str(html), "scores": scores and str(scores)}
    command = build_next_command(
        result.verdict, source, suite, detectors or (), reference, env, seed, pairs, plugin or (), column_map
    )
    common.print_result(document, as_json, print_audit, *command)
    if result.verdict == "inconclusive":
        raise PoisonkitError(
            "The audit is inconclusive: the data has under 200 usable rows, or the changes injected into a copy of it "
            "were not found. Give it more rows; with 200 or more, --reference, --env or another --suite may help."
        )
    if result.verdict == "found":
        raise Exit(1)
