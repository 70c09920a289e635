"""Models with distorted loss surfaces, and published ones, on which `evaluate` is compared with AutoAttack."""
