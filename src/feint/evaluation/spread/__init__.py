"""Work on several devices or on a Ray cluster. See docs/scale.md.

A worker is the same process in both cases. On a cluster, an actor starts it and a relay carries its messages.
"""
