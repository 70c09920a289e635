"""What the defenses that learn have in common."""

from feint.defenses.fitted.base import Fitted

__all__ = ["Fitted"]
