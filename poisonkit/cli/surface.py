"""`poisonkit surface`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from poisonkit.cli import common


def surface(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Policy files, or their directories under runs/.")],
    grid: Annotated[int, Option(help="Points along each side; odd.")] = 11,
    radius: Annotated[float, Option(help="The largest step, as a fraction of each neuron's weight norm.")] = 1.0,
    episodes: Annotated[int, Option(help="Evaluation episodes at each point.")] = 5,
    env: common.EnvOption = None,
    seed: common.SeedOption = 0,
    device: Annotated[str, Option(help="Checked, but rollouts always run on the CPU's cores.")] = "auto",
    out: Annotated[Path, Option(help="A .png, .svg or .pdf file.")] = Path("surface.png"),
    force: common.ForceOption = False,
    plugin: common.PluginOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Plot the reward surfaces of trained policies side by side, and measure their flatness."""
    from poisonkit.api import surface as api
    from poisonkit.engine.execution import find_device
    from poisonkit.report.surfaces import print_surfaces

    find_device(device)
    surfaces = api.surface(
        *runs,
        grid=grid,
        radius=radius,
        episodes=episodes,
        env=env,
        seed=seed,
        out=out,
        force=force,
        plugins=plugin or (),
    )
    options = "--grid", grid, "--radius", radius, "--episodes", episodes, *(("--env", env) if env else ())
    options += (
        "--seed",
        seed + 1,
        "--out",
        out.with_stem(f"{out.stem}-{seed + 1}"),
        *common.format_repeated_options(plugin),
    )
    common.print_result(
        surfaces.summary, as_json, lambda _: print_surfaces(surfaces.result), "surface", *runs, *options
    )
