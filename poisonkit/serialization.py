"""The version check of every stored format."""

from poisonkit.errors import PoisonkitError


def require_supported_version(version: int, latest_version: int, name: object) -> None:
    """Raise if the file `name` has a format `version` above the `latest_version` that this release reads."""
    if version > latest_version:
        raise PoisonkitError(
            f"{name} was written by a later poisonkit: its format version is {version}, and the latest supported "
            f"version is {latest_version}. Upgrade poisonkit to read it."
        )
