"""How `evaluate` spends its effort on one shard."""
