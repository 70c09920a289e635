"""Three small digit classifiers and the digits to try them on. assets/README.md gives their sources."""

from feint.demo.models import ASSETS, EPS, certified_model, digits, network, plain_model, robust_model

__all__ = ["ASSETS", "EPS", "certified_model", "digits", "network", "plain_model", "robust_model"]
