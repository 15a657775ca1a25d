"""The contract checks accept the built-in entries and the examples, and name each kind of violation."""

import itertools
import json

import numpy as np
import pytest
import torch
from small_runs import create_training, make_small_run, make_small_settings
from toy_data import make_toy_dataset

from poisonkit.agents import training
from poisonkit.plugins import (
    AGENTS,
    ATTACKS,
    DEFENCES,
    DETECTORS,
    FORMATS,
    Agent,
    AgentConfig,
    Attack,
    ContractError,
    Dataset,
    Defence,
    DefenceResult,
    Detection,
    Format,
    NetworkSpec,
    NewRewards,
    PoisonkitError,
    Shift,
    check_entry,
    check_plugin,
    export_arrays,
)

COUNTER = itertools.count()


@pytest.mark.parametrize(
    ("kind", "name"),
    [("attack", "sensor-bias"), ("detector", "state_jumps"), ("defence", "trim-residuals"), ("victim", "weighted-bc")],
)
def test_example_passes(repository, kind, name):
    assert check_plugin(repository / f"examples/plugins/{kind}.py") == [name]


def test_file_without_entries_is_refused(tmp_path):
    (tmp_path / "empty.py").touch()
    with pytest.raises(PoisonkitError, match="registers nothing"):
        check_plugin(tmp_path / "empty.py")


@pytest.mark.parametrize("algo", AGENTS)
def test_builtin_victim_passes(algo, monkeypatch):
    validated, validate_losses = [], training.validate_losses
    monkeypatch.setattr(training, "is_builtin", lambda definition: False)
    monkeypatch.setattr(training, "validate_losses", lambda *args: validated.append(validate_losses(*args)))
    check_entry(AGENTS, algo, settings=make_small_settings(algo))
    assert validated


@pytest.mark.parametrize(
    ("propose", "message"),
    [
        (lambda target: None, "returned a NoneType"),
        (lambda target: Shift(np.ones(2000, bool), np.ones((2000, 2))), "integer indices from 0 to 1999"),
        (lambda target: Shift(np.array([-1]), np.ones((1, 2))), "integer indices from 0 to 1999"),
        (lambda target: Shift(np.arange(21), np.ones((21, 2))), "at most 20 different rows"),
        (lambda target: Shift(np.arange(5), np.ones((5, 3))), r"shape \(5, 3\); expected \(5, 2\)"),
        (lambda target: Shift(np.arange(5), np.full((5, 2), np.nan)), "not finite"),
        (lambda target: NewRewards(np.arange(5), np.ones(5)), "its fields are actions"),
        (lambda target: Shift(np.arange(5) + next(COUNTER), np.ones((5, 2), int)), "from target.rng"),
    ],
)
def test_attack_violation(propose, message):
    ATTACKS["mine"] = Attack(propose, 0.01, 0.5, ("actions",), ("l2",))
    with pytest.raises(ContractError, match=message):
        check_entry(ATTACKS, "mine")


@pytest.mark.parametrize(
    ("detect", "message"),
    [
        (lambda case: Detection(np.zeros(3)), "score for each row"),
        (lambda case: Detection(case.data.rewards + next(COUNTER)), "from case.create_rng"),
        (lambda case: Detection(case.data.rewards, {"rows": np.arange(2000) < 7}), "flags 7 of 2000 clean rows"),
        (lambda case: Detection(case.data.rewards - case.data.rewards[100]), "IndexError"),
    ],
)
def test_detector_violation(detect, message):
    DETECTORS["mine"] = detect
    with pytest.raises(PoisonkitError, match=message):
        check_entry(DETECTORS, "mine")


@pytest.mark.parametrize(
    ("apply", "message"),
    [
        (lambda data, context: data, "returned a Dataset"),
        (lambda data, context: DefenceResult(data.replace(actions=data.actions[:, :1])), r"expected \(2000, 2\)"),
        (lambda data, context: DefenceResult(data.replace(rewards=data.rewards[:5])), r"expected \(5, 3\)"),
        (lambda data, context: DefenceResult(data, {"rows": np.arange(2)}), "plain Python values"),
        (lambda data, context: DefenceResult(data.replace(rewards=data.rewards + next(COUNTER))), "context.seed"),
    ],
)
def test_defence_violation(apply, message):
    DEFENCES["mine"] = Defence(apply)
    with pytest.raises(PoisonkitError, match=message):
        check_entry(DEFENCES, "mine")


class JsonFormat(Format):
    suffixes = (".json",)

    def read(self, path, config):
        return Dataset.from_arrays(json.loads(path.read_text()))

    def write(self, dataset, path, config):
        path.write_text(json.dumps({key: values.tolist() for key, values in export_arrays(dataset)}))


def test_format_that_loses_the_manifest_is_a_violation():
    check_entry(FORMATS, "npz")
    FORMATS["json"] = JsonFormat()
    with pytest.raises(PoisonkitError, match=r"does not preserve .* manifest"):
        check_entry(FORMATS, "json")


def register_victim(compute_actor_loss, **attributes):
    """`compute_actor_loss(actor, batch, networks)` may also read a second network, "v"."""

    class Mine(Agent):
        name, config_type = "mine", AgentConfig

        def networks(self):
            return {name: NetworkSpec((self.observation_size, 4, self.action_size), 1e-2) for name in ("actor", "v")}

        def objectives(self, batch, step):
            return {
                "actor": lambda actor: compute_actor_loss(actor, batch, step.networks),
                "v": lambda v: compute_error(v(batch.s)),
            }

    AGENTS["mine"] = type("Mine", (Mine,), attributes)


def compute_error(values):
    return values.square().mean(dim=(1, 2))


def compute_loss_ignoring_argument(actor, batch, networks):
    return compute_error(networks["actor"](batch.s))


def compute_loss_through_v(actor, batch, networks):
    return compute_error(actor(batch.s) - networks["v"](batch.s))


@pytest.mark.parametrize(
    ("loss", "attributes", "message"),
    [
        (compute_loss_ignoring_argument, {"sam_networks": ("actor",)}, "in place of its argument"),
        (compute_loss_through_v, {}, "'actor' loss of mine sends gradients to the 'v' network"),
        (compute_loss_through_v, {"shared_gradients": {"actor": ("v",)}, "sam_networks": ("v",)}, "SAM drops them"),
        (compute_loss_through_v, {"sam_networks": ("q",)}, "lacks 'q'"),
        (lambda actor, batch, _: actor(batch.s).mean(), {}, r"shape \(\) for 1 member"),
        (lambda actor, batch, _: compute_error(actor.frozen()(batch.s)), {}, "no gradient"),
        (lambda actor, batch, _: compute_error(actor(batch.s)) * batch.r.max().item(), {}, "in Python, by item"),
        (lambda actor, batch, _: compute_error(actor(batch.s) - batch.a.mean(dim=0)), {}, "other members"),
        (lambda actor, batch, _: compute_error(actor(batch.s) - torch.randn_like(batch.a)), {}, "different results"),
    ],
)
def test_victim_violation(loss, attributes, message):
    register_victim(loss, **attributes)
    with pytest.raises(ContractError, match=message):
        check_entry(AGENTS, "mine")


@pytest.mark.parametrize(
    ("loss", "attributes"),
    [(compute_loss_ignoring_argument, {}), (compute_loss_through_v, {"shared_gradients": {"actor": ("v",)}})],
)
def test_permitted_loss_passes(loss, attributes):
    register_victim(loss, **attributes)
    assert check_entry(AGENTS, "mine") is None


def test_training_validates_losses_without_an_explicit_check():
    register_victim(compute_loss_through_v)
    with pytest.raises(ContractError, match="sends gradients"):
        create_training(make_small_run(make_toy_dataset(100), "mine"))
