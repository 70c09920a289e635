"""The graph of an unmodified model, from one pass of it."""

from feint.proofs.tracing.recorder import trace

__all__ = ["trace"]
