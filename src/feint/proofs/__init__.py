"""Proofs that no input of a region changes a network's answer.

`trace` gives a model's graph, `linear` and `bends` hold the rules, `Bounds` walks the graph with them, and `prove`
goes on to optimised slopes and branching.
"""

from feint.proofs.bounds import Bounds
from feint.proofs.claim import Claim, OutOfTime, Refuted, Task
from feint.proofs.classifier import graph_of, margins, region_of
from feint.proofs.graph import Graph, Unsupported
from feint.proofs.ladder import prove
from feint.proofs.lipschitz import lipschitz_constant
from feint.proofs.region import Ball, Box, Diamond
from feint.proofs.tracing import trace

__all__ = [
    "Ball",
    "Bounds",
    "Box",
    "Claim",
    "Diamond",
    "Graph",
    "OutOfTime",
    "Refuted",
    "Task",
    "Unsupported",
    "graph_of",
    "lipschitz_constant",
    "margins",
    "prove",
    "region_of",
    "trace",
]
