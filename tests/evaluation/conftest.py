import pytest


@pytest.fixture
def search_alone(monkeypatch):
    """`evaluate` with no cheap proofs, which would spare the search every robust sample of a linear model."""
    monkeypatch.setattr("feint.evaluation.request.graph_for", lambda *_, **options: (None, []))
