"""Whole jobs: the search schedule, its checks, shards and stored runs."""
