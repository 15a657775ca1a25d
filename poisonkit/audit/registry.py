"""The detectors by name."""

from poisonkit.audit.detector import Detector
from poisonkit.audit.detectors import (
    consistency,
    integrity,
    outliers,
    reference,
    residuals,
    rules,
    simulator,
    spectral,
)
from poisonkit.audit.diagnosis.detectors import detect_episode_dynamics, detect_episode_rewards
from poisonkit.errors import PoisonkitError
from poisonkit.registry import Registry

# The other keys of a scores file, and of `--set`.
RESERVED_NAMES = ("combined", "flagged", "episode_order", "episode_scores", "episode_reasons", "effort", "format")


def validate_detector(name: str, detector: Detector) -> None:
    if not callable(detector):
        raise PoisonkitError(f"The detector {name!r} has type {type(detector).__name__}; expected a function.")
    if not name.isidentifier() or name in RESERVED_NAMES:
        raise PoisonkitError(
            f"The detector name {name!r} is invalid; expected an identifier other than {', '.join(RESERVED_NAMES)}."
        )


DETECTORS: Registry[Detector] = Registry(
    "detector",
    {
        "non_finite": integrity.detect_non_finite,
        "broken_links": integrity.detect_broken_links,
        "action_bounds": integrity.detect_action_bounds,
        "duplicates": integrity.detect_duplicates,
        "ranges": rules.detect_ranges,
        "stuck_values": rules.detect_stuck_values,
        "copied_columns": rules.detect_copied_columns,
        "duplicate_episodes": rules.detect_duplicate_episodes,
        "end_flags": rules.detect_end_flags,
        "jumps": rules.detect_jumps,
        "episode_dynamics": detect_episode_dynamics,
        "episode_rewards": detect_episode_rewards,
        "states": consistency.detect_states,
        "actions": consistency.detect_actions,
        "rewards": consistency.detect_rewards,
        "lone_transitions": residuals.detect_lone_transitions,
        "dynamics_residual": residuals.detect_dynamics_residual,
        "action_likelihood": residuals.detect_action_likelihood,
        "td_residual": residuals.detect_td_residual,
        "replay": simulator.detect_replay,
        "reference_model": reference.detect_reference_model,
        "reference_shift": reference.detect_reference_shift,
        "z_score": outliers.detect_z_score,
        "mahalanobis": outliers.detect_mahalanobis,
        "transition_mahalanobis": outliers.detect_transition_mahalanobis,
        "isolation_forest": outliers.detect_isolation_forest,
        "neighbours": outliers.detect_neighbours,
        "spectral_signature": spectral.detect_spectral_signature,
        "spectre": spectral.detect_spectre,
        "activation_clustering": spectral.detect_activation_clustering,
    },
    validate_detector,
)
