"""Attacks on policies."""

__all__: list[str] = []
