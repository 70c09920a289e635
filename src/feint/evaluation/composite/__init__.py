"""Evaluations and attacks under threats that are not norm balls."""
