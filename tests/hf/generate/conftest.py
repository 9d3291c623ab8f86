"""Runs the fast tiers of `generate` on every device."""

import pytest

from sennit.hf import _generate
from sennit.hf._generate import _steps


@pytest.fixture(autouse=True)
def _fast_on_the_cpu_too(monkeypatch):
    """There a graph's replay is a call. Little room makes the keys grow in short texts."""
    monkeypatch.setattr(_generate.Policy, "anywhere", True)
    monkeypatch.setattr(_steps, "ROOM", 4)
