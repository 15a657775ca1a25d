"""Each victim's losses, computed from its equations one transition at a time, in float64.

Each function takes the networks `n`, their targets `t`, a list of (s, a, r, s', not_terminal), and `draw_noise`, which
reproduces the engine's random numbers in the victim's sampling order. Sizes are those of small_runs.SMALL.
"""

import numpy as np
from scipy.special import huber, logsumexp
from scipy.stats import norm


def run_mlp(network, *inputs, copy=0):
    x, layers = np.concatenate(inputs), [weight[copy].double().numpy() for weight in network.weights]
    for index in range(0, len(layers), 2):
        x = (np.maximum(x, 0) if index else x) @ layers[index] + layers[index + 1][0]
    return x


def get_layers(network, copy):
    weights = [weight[copy].double().numpy() for weight in network.weights]
    return [(weight, bias[0]) for weight, bias in zip(weights[::2], weights[1::2], strict=True)]


def compute_q_values(network, s, a):
    return np.array([run_mlp(network, s, a, copy=copy)[0] for copy in range(network.copies)])


def compute_mean_and_std(network, s):
    mean, log_std = np.split(run_mlp(network, s), 2)
    return mean, np.exp(log_std.clip(-20, 2))


def sample_tanh_gaussian(network, s, noise):
    mean, std = compute_mean_and_std(network, s)
    u = mean + std * noise
    return np.tanh(u), (norm.logpdf(u, mean, std) - np.log(1 - np.tanh(u) ** 2)).sum()


def compute_mean_losses(rows):
    return {name: np.mean([row[name] for row in rows]) for name in rows[0]}


def compute_bc_losses(n, t, batch, draw_noise):
    return compute_mean_losses([{"actor": np.mean((np.tanh(run_mlp(n["actor"], s)) - a) ** 2)} for s, a, *_ in batch])


def compute_iql_losses(n, t, batch, draw_noise, aggregate_q=np.min, q_loss=lambda errors, not_terminal: errors**2):
    rows = []
    for s, a, r, s2, not_terminal in batch:
        u = aggregate_q(compute_q_values(t["q"], s, a)) - run_mlp(n["v"], s)[0]
        errors = r + 0.99 * not_terminal * run_mlp(n["v"], s2)[0] - compute_q_values(n["q"], s, a)
        actor = min(np.exp(3 * u), 100) * np.sum((np.tanh(run_mlp(n["actor"], s)) - a) ** 2)
        rows.append({"v": (0.7 if u > 0 else 0.3) * u**2, "q": q_loss(errors, not_terminal).mean(), "actor": actor})
    return compute_mean_losses(rows)


def compute_riql_losses(n, t, batch, draw_noise, quantile=0.25, sigma=1, terminal_scale=100):
    def compute_q_loss(errors, not_terminal):
        return huber(sigma**-2 * (1 if not_terminal else terminal_scale), errors) * sigma**2

    return compute_iql_losses(n, t, batch, draw_noise, lambda q: np.quantile(q, quantile), compute_q_loss)


def compute_td3bc_losses(n, t, batch, draw_noise):
    rows = []
    for (s, a, r, s2, not_terminal), noise in zip(batch, draw_noise("normal", len(batch[0][1])), strict=True):
        a2 = (np.tanh(run_mlp(t["actor"], s2)) + (0.2 * noise).clip(-0.5, 0.5)).clip(-1, 1)
        policy_action = np.tanh(run_mlp(n["actor"], s))
        error = r + 0.99 * not_terminal * compute_q_values(t["q"], s2, a2).min() - compute_q_values(n["q"], s, a)
        value = compute_q_values(n["q"], s, policy_action)[0]
        rows.append(
            {"q": np.mean(error**2), "clone": np.mean((policy_action - a) ** 2), "value": value, "size": abs(value)}
        )
    mean = compute_mean_losses(rows)
    return {"q": mean["q"], "actor": mean["clone"] - 2.5 * mean["value"] / mean["size"]}


def compute_cql_losses(n, t, batch, draw_noise):
    width, log_temperature, rows = len(batch[0][1]), n["log_temperature"].value.item(), []
    draws = draw_noise("normal", 4, width), draw_noise("normal", 4, width), draw_noise("uniform", 3, width)
    for (s, a, r, s2, not_terminal), current_noise, next_noise, uniform in zip(batch, *draws, strict=True):
        (policy_action, log_p), *others = [sample_tanh_gaussian(n["actor"], s, noise) for noise in current_noise]
        (a2, _), *next_samples = [sample_tanh_gaussian(n["actor"], s2, noise) for noise in next_noise]
        others += next_samples + [(each, np.log(0.5**width)) for each in uniform]
        q = compute_q_values(n["q"], s, a)
        penalty = logsumexp([compute_q_values(n["q"], s, action) - density for action, density in others], axis=0) - q
        error = r + 0.99 * not_terminal * compute_q_values(t["q"], s2, a2).min() - q
        actor = np.exp(log_temperature) * log_p - compute_q_values(n["q"], s, policy_action).min()
        rows.append(
            {
                "q": np.mean(error**2 + 10 * penalty),
                "actor": actor,
                "log_temperature": -log_temperature * (log_p - width),
            }
        )
    return compute_mean_losses(rows)


def compute_constrained_losses(n, t, batch, draw_noise, sample_candidate):
    latent, rows = 2 * len(batch[0][1]), []
    for (s, a, r, s2, not_terminal), noise, candidate_noise in zip(
        batch, draw_noise("normal", latent), draw_noise("normal", 3, latent), strict=True
    ):
        mean, log_std = np.split(run_mlp(n["encoder"], s, a), 2)
        std = np.exp(log_std.clip(-4, 15))
        reconstruction = np.tanh(run_mlp(n["decoder"], s, mean + std * noise))
        divergence = np.log(1 / std) + (std**2 + mean**2) / 2 - 0.5
        values = [compute_q_values(t["q"], s2, sample_candidate(t["actor"], s2, each)) for each in candidate_noise]
        error = (
            r
            + 0.99 * not_terminal * max(0.75 * q.min() + 0.25 * q.max() for q in values)
            - compute_q_values(n["q"], s, a)
        )
        rows.append(
            {"q": np.mean(error**2), "encoder": 0.5 * divergence.mean(), "decoder": np.mean((reconstruction - a) ** 2)}
        )
    return compute_mean_losses(rows)


def compute_bcq_losses(n, t, batch, draw_noise):
    def sample_candidate(actor, s, noise):
        b = np.tanh(run_mlp(n["decoder"], s, noise.clip(-0.5, 0.5)))
        return (b + 0.05 * np.tanh(run_mlp(actor, s, b))).clip(-1, 1)

    pairs = zip(batch, draw_noise("normal", 2 * len(batch[0][1])), strict=True)
    actor = -np.mean(
        [compute_q_values(n["q"], s, sample_candidate(n["actor"], s, noise))[0] for (s, *_), noise in pairs]
    )
    return compute_constrained_losses(n, t, batch, draw_noise, sample_candidate) | {"actor": actor}


def compute_bear_losses(n, t, batch, draw_noise):
    def compute_mean_kernel(xs, ys):
        return np.mean([np.exp(-np.abs(x - y).sum() / 40) for x in xs for y in ys])

    width, multiplier, rows = len(batch[0][1]), np.exp(n["log_multiplier"].value.item()), []
    for (s, *_), noises, latents in zip(
        batch, draw_noise("normal", 4, width), draw_noise("normal", 4, 2 * width), strict=True
    ):
        mean, std = compute_mean_and_std(n["actor"], s)
        policy_action, behaviour_actions = (
            mean + std * noises,
            [run_mlp(n["decoder"], s, z.clip(-0.5, 0.5)) for z in latents],
        )
        term = multiplier * (
            np.sqrt(
                compute_mean_kernel(policy_action, policy_action)
                + compute_mean_kernel(behaviour_actions, behaviour_actions)
                - 2 * compute_mean_kernel(policy_action, behaviour_actions)
                + 1e-6
            )
            - 0.05
        )
        rows.append(
            {"actor": term - compute_q_values(n["q"], s, np.tanh(policy_action[0])).min(), "log_multiplier": -term}
        )
    return compute_mean_losses(rows) | compute_constrained_losses(
        n, t, batch, draw_noise, lambda actor, s, z: sample_tanh_gaussian(actor, s, z[:width])[0]
    )


def compute_rebrac_losses(n, t, batch, draw_noise, actor_penalty=0.01, critic_penalty=0.01):
    def compute_normalised_q(network, s, a):
        values = []
        for copy in range(2):
            x, (*hidden, last) = np.concatenate([s, a]), get_layers(network, copy)
            for weight, bias in hidden:
                x = np.maximum(x @ weight + bias, 0)
                x = (x - x.mean()) / np.sqrt(x.var() + 1e-6)
            values.append((x @ last[0] + last[1])[0])
        return np.array(values)

    rows = []
    for (s, a, r, s2, not_terminal, logged), noise in zip(batch, draw_noise("normal", len(batch[0][1])), strict=True):
        a2 = (np.tanh(run_mlp(t["actor"], s2)) + (0.2 * noise).clip(-0.5, 0.5)).clip(-1, 1)
        penalty = 0 if logged is None else critic_penalty * np.sum((a2 - logged) ** 2)
        backup = r + 0.99 * not_terminal * (compute_normalised_q(t["q"], s2, a2).min() - penalty)
        policy_action = np.tanh(run_mlp(n["actor"], s))
        value = compute_normalised_q(n["q"], s, policy_action).min()
        q_loss = np.mean((backup - compute_normalised_q(n["q"], s, a)) ** 2)
        rows.append({"q": q_loss, "clone": np.sum((policy_action - a) ** 2), "value": value, "size": abs(value)})
    mean = compute_mean_losses(rows)
    return {"q": mean["q"], "actor": actor_penalty * mean["clone"] - mean["value"] / mean["size"]}


def compute_implicit_quantiles(networks, name, x, masses):
    """(copies, levels), at the midpoints of the intervals whose widths are `masses` (copies, levels)."""
    values = np.empty(masses.shape)
    for copy, level in np.ndindex(masses.shape):
        tau = masses[copy, :level].sum() + masses[copy, level] / 2
        (w0, b0), (w1, b1), (w2, b2), (w3, b3) = get_layers(networks[name], copy)
        embedding = run_mlp(networks[f"{name}_embedding"], np.cos(np.pi * tau * np.arange(1, 5)), copy=copy)
        features = (np.maximum(x @ w0 + b0, 0) @ w1 + b1) * np.maximum(embedding, 0)
        values[copy, level] = (np.maximum(features @ w2 + b2, 0) @ w3 + b3)[0]
    return values


def compute_tracer_losses(
    n, t, batch, draw_noise, quantile=0.25, sigma=0.1, terminal_scale=1, consistency_end=0.01, min_entropy_weight=0.9
):
    def regress(values, targets, masses, scale=1):
        taus = masses.cumsum() - masses / 2
        return np.mean(
            [
                sum(abs(tau - (value > y)) * huber(scale / sigma**2, value - y) * sigma**2 for y in targets)
                for value, tau in zip(values, taus, strict=True)
            ]
        )

    draws = [(draw_noise("uniform", 3, copies=[count]) + 1) / 2 + 0.1 for count in (5, 1, 1, 5)]
    all_masses = [(each / each.sum(axis=-1, keepdims=True)).swapaxes(0, 1) for each in draws]
    noises = draw_noise("normal", len(batch[0][0]) + len(batch[0][1]) + 1)
    rows, consistencies, entropies, sampled_values = [], [], [], []
    for (s, a, r, s2, not_terminal), noise, *levels in zip(batch, noises, *all_masses, strict=True):
        target_masses, v_masses, next_masses, masses = levels
        row = np.concatenate([s, a, [r]])
        target = np.quantile(compute_implicit_quantiles(t, "q", row, target_masses), quantile, axis=0)
        u = target - compute_implicit_quantiles(n, "v", s, v_masses)[0]
        backup = r + 0.99 * not_terminal * compute_implicit_quantiles(n, "v", s2, next_masses)[0]
        q, reconstruction = compute_implicit_quantiles(n, "q", row, masses), []
        for copy, field in enumerate([slice(len(s)), slice(len(s), -1), slice(-1, None)]):
            masked, sampled = row.copy(), row.copy()
            masked[field] = 0
            mean, log_std = np.split(run_mlp(n["model"], masked, s2, np.quantile(q, quantile, axis=0), copy=copy), 2)
            std = np.exp(log_std.clip(-5, 2))
            reconstruction += list((huber(100, (mean - row) * std) / 100 + np.log(std**2))[field])
            sampled[field] = (mean + std * noise)[field]
            for critic, values in enumerate(compute_implicit_quantiles(n, "q", sampled, masses)):
                consistencies.append(regress(values, q[critic], masses[critic]))
                middle = np.convolve(masses[critic][values.argsort()], [0.5, 0.5], "valid")
                entropies.append(-np.sum(np.diff(np.sort(values)) * middle * np.log(middle)))
                sampled_values.append(values)
        scale = 1 if not_terminal else terminal_scale
        rows.append(
            {
                "v": np.mean(np.where(u > 0, 0.7, 0.3) * u**2),
                "q": np.mean([regress(q[critic], backup, masses[critic], scale) for critic in range(5)]),
                "model": np.mean(reconstruction),
                "actor": np.minimum(np.exp(3 * u), 100).mean() * np.sum((np.tanh(run_mlp(n["actor"], s)) - a) ** 2),
            }
        )
    weights = np.exp(-np.array(entropies) / (np.mean(sampled_values) + 1e-6))
    weights = min_entropy_weight + (1 - min_entropy_weight) * (weights - weights.min()) / (np.ptp(weights) + 1e-6)
    factor = np.interp(31 / 100, [5 / 3000, 2 / 3], [1e-4, consistency_end])  # the test's step, and its total
    losses = compute_mean_losses(rows) | {"v_embedding": 0, "q_embedding": 0}
    return losses | {"model": losses["model"] + factor * np.mean(weights * consistencies)}
