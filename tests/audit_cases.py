"""Runs one registered detector on arrays."""

from poisonkit.audit.detector import Case
from poisonkit.audit.execution import run_detector
from poisonkit.audit.registry import DETECTORS
from poisonkit.audit.transitions import Transitions
from poisonkit.data.sources.resolve import load


def load_transitions(source):
    return Transitions.from_dataset(load(source))


def make_case(source, **options):
    return Case(load_transitions(source), **options)


def run_builtin(name, case):
    return run_detector(name, DETECTORS[name], case)
