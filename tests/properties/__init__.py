"""Seeded random calls of every public operation, valid and not."""
