"""Faults that change values, and keep the rows and flags. Each returns the faulty data and the chosen rows."""

import numpy as np

from poisonkit.attacks.faults.site import InapplicableFaultError, Site, list_rows
from poisonkit.data.dataset import Dataset

Injection = tuple[Dataset, np.ndarray]

# Degrees per radian, millimetres per metre, feet per metre, centimetres per inch, rpm per rad/s, percent, km/h per m/s.
UNIT_FACTORS = (180 / np.pi, 1000, 3.28084, 2.54, 30 / np.pi, 100, 3.6)
SENTINELS = (-9999, 32767, 65535, 1e9)


def inject_spikes(site: Site) -> Injection:
    columns, size = site.choose_columns(), site.choose_size(site.draw_sign() * site.draw_log_uniform(30, 1e5))
    return site.transform_values(columns, lambda old: old + size * site.std[columns])


def inject_sentinel(site: Site) -> Injection:
    columns = site.choose_columns()
    limit = 10 * np.abs(site.values[:, columns]).max().astype(float)
    size = site.choose_size(site.rng.choice([value for value in SENTINELS if abs(value) > limit] or [100 * limit]))
    return site.transform_values(columns, lambda _: size)


def inject_non_finite(site: Site) -> Injection:
    value = site.rng.choice([np.nan, np.nan, np.inf, -np.inf])
    return site.transform_values(site.choose_columns(), lambda _: value)


def inject_garbage(site: Site) -> Injection:
    columns, size = site.choose_columns(site.rng.choice([1, 3])), site.choose_size(site.draw_log_uniform(50, 1e4))
    mean, std = site.mean[columns], site.std[columns]
    return site.transform_values(columns, lambda old: mean + size * std * site.rng.normal(size=old.shape))


def inject_lag(site: Site) -> Injection:
    """logged[t] = true[t - lag]. The first or last value of an episode fills the gap."""
    lag = site.draw_sign() * int(site.rng.choice([1, 1, 2, 3])) if site.config.lag is None else site.config.lag
    if abs(lag) >= site.data.episodes.lengths.max():
        raise InapplicableFaultError(f"no episode is longer than the lag {lag}")
    site.details["lag"] = lag
    return site.transform_values(
        site.choose_columns(None), lambda old: old.take(np.arange(len(old)) - lag, 0, mode="clip")
    )


def inject_unit_change(site: Site) -> Injection:
    factor = site.choose_size(site.rng.choice(UNIT_FACTORS) ** site.draw_sign())
    return site.transform_values(site.choose_columns(), lambda old: factor * old)


def inject_reward_scale(site: Site) -> Injection:
    factor = site.choose_size(site.draw_log_uniform(1.5, 4) ** site.draw_sign())
    return site.transform_values(site.choose_columns(), lambda old: factor * old + 0.0)  # -0.0 would be a change


def inject_sign_flip(site: Site) -> Injection:
    return site.transform_values(site.choose_columns(), lambda old: np.where(old == 0, old, -old))


def inject_offset(site: Site) -> Injection:
    columns, size = site.choose_columns(), site.choose_size(site.draw_sign() * site.draw_log_uniform(1.5, 8))
    return site.transform_values(columns, lambda old: old + size * site.std[columns])


def inject_column_swap(site: Site) -> Injection:
    return site.transform_values(site.choose_columns(2, min_count=2), lambda old: np.roll(old, 1, axis=1))


def inject_frozen_values(site: Site) -> Injection:
    return site.transform_values(site.choose_columns(None if site.rng.random() < 0.3 else 1), lambda old: old[0])


def inject_zeros(site: Site) -> Injection:
    return site.transform_values(site.choose_columns(None if site.field == "actions" else 1), lambda _: 0.0)


def inject_constant(site: Site) -> Injection:
    columns = site.choose_columns(int(site.rng.integers(1, 4)))
    medians = np.quantile(site.values[:, columns], 0.5, axis=0, method="lower")
    return site.transform_values(columns, lambda _: medians)


def inject_copied_columns(site: Site) -> Injection:
    """Consecutive observation columns overwrite the action columns."""
    observations = site.data.observations
    varying = np.flatnonzero(site.data.get_std("observations") > 0)
    columns = site.choose_columns(len(varying) if site.rng.random() < 0.5 else 1)
    if len(varying) < len(columns):
        raise InapplicableFaultError(f"observations has fewer than {len(columns)} varying columns")
    sources = varying[site.rng.integers(len(varying) - len(columns) + 1) :][: len(columns)]
    site.details["source_columns"] = sources.tolist()
    rows, actions = list_rows(site.choose_segments()), site.values.copy()
    actions[np.ix_(rows, columns)] = observations[np.ix_(rows, sources)]
    return site.data.replace(actions=actions), rows


def inject_foreign_values(site: Site) -> Injection:
    """The values of other consecutive rows, as after a join on the wrong episode."""
    columns = site.choose_columns(None)
    return site.transform_values(
        columns,
        lambda old: site.values.take(site.rng.integers(len(site.data)) + np.arange(len(old)), 0, mode="wrap")[
            :, columns
        ],
    )


def inject_noise(site: Site) -> Injection:
    """Each row moves by `size` standard deviations in each column, with random signs."""
    columns, size = (
        site.choose_columns(None if site.rng.random() < 0.5 else 1),
        site.choose_size(site.rng.uniform(0.7, 2)),
    )
    return site.transform_values(
        columns, lambda old: old + size * site.std[columns] * site.rng.choice([-1, 1], old.shape)
    )


def inject_time_reversal(site: Site) -> Injection:
    return site.transform_values(site.choose_columns(None), lambda old: old[::-1])


def inject_slow_dynamics(site: Site) -> Injection:
    """The states advance `size` steps per row, while the actions and rewards keep their rate."""
    speed = site.choose_size(site.rng.uniform(0.3, 0.6))

    def interpolate_states(old: np.ndarray) -> np.ndarray:
        steps = np.arange(len(old))
        return np.column_stack([np.interp(speed * steps, steps, column) for column in old.T])

    return site.transform_values(site.choose_columns(None), interpolate_states)
