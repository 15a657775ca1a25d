"""Audits with given findings, for tests of the stages that follow detection."""

import numpy as np
import torch

import poisonkit
from poisonkit.audit.detector import Detection, ModelConfig
from poisonkit.audit.pipeline import run_audit
from poisonkit.audit.suites import Suite
from poisonkit.settings import Settings


def audit_with_findings(source, *findings):
    def get_fixed_findings(case):
        return Detection(np.zeros(len(case.data)), findings=findings)

    effort = ModelConfig(steps=100, width=16)
    suite = Suite("fixed", {"fixed": get_fixed_findings}, {"fixed": "facts"}, effort, {"fixed": Settings()})
    return run_audit(poisonkit.load(source), suite, 0, torch.device("cpu"), None, None)


def clean_with_findings(source, *findings, **options):
    return poisonkit.clean(source, audit=audit_with_findings(source, *findings), **options)
