"""Clips of speech, and the models that transcribe them."""
