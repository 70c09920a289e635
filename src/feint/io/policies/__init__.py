"""Gymnasium environments, and the policies that act in them."""
