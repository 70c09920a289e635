"""Stand-ins for the user's model that are faster, or that give gradients where it hides them."""

from feint.twin.views import Views

__all__ = ["Views"]
