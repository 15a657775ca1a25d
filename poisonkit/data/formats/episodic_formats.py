"""The built-in formats that store whole episodes, by name. Each is recognised by its content."""

from poisonkit.data.formats.base import Format
from poisonkit.data.formats.d3rlpy import D3rlpyFormat
from poisonkit.data.formats.imitation import ImitationFormat, ImitationNpzFormat
from poisonkit.data.formats.lerobot.format import LeRobotFormat
from poisonkit.data.formats.maniskill import ManiSkillFormat
from poisonkit.data.formats.minari.format import MinariFormat
from poisonkit.data.formats.ogbench import OgbenchFormat
from poisonkit.data.formats.rllib.format import RllibFileFormat, RllibFormat
from poisonkit.data.formats.robomimic import RobomimicFormat
from poisonkit.data.formats.stable_baselines import StableBaselinesFormat

# Later entries are asked first, so RLlib, which searches a directory, comes before those with a metadata file.
EPISODIC_FORMATS: dict[str, Format] = {
    entry.name: entry
    for entry in (
        *(RllibFormat(), RllibFileFormat(), D3rlpyFormat(), ManiSkillFormat(), RobomimicFormat()),
        *(OgbenchFormat(), StableBaselinesFormat(), ImitationNpzFormat(), ImitationFormat()),
        *(LeRobotFormat(), MinariFormat()),
    )
}
