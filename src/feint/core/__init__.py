"""The types that everything else shares, and the engine that runs attacks."""
