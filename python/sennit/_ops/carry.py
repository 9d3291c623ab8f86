"""Carries a state through the summaries of a sequence's pieces."""

from .._core.op import declared
from .._core.signature import Signature

carry_states = declared(Signature("carry_states"))
