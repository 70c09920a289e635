"""Runs on disk: writing and resuming them, reading them back, auditing and comparing them."""
