"""Branch and bound (Bunel et al. 2020): on the inputs where they are few, and otherwise on ReLUs."""
