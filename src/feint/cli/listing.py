"""`feint list`."""

from dataclasses import fields

import feint


def methods() -> None:
    """List the attacks and defenses, with what each needs and its settings."""
    for name, kind in (feint.attacks.METHODS | feint.attacks.FITTED).items():
        budget = "; finds the smallest distance if there is no --eps" if kind.minimal else ""
        print(f"{name}: {kind.paper}\n  needs {kind.access}; works in {', '.join(kind.norms) or 'no threat'}{budget}")
        if fields(kind):
            print("  " + ", ".join(f"{field.name}={field.default}" for field in fields(kind)))
    print("\nTraining methods, for feint train --method NAME")
    for name, method in feint.training.METHODS.items():
        print(f"{name}: {method.paper}\n  {feint.training.usage(method) or 'no settings'}")
    print("\nDefenses, for --defense NAME:ARGS")
    for name, defense in feint.defenses.methods().items():
        print(f"{name}: {defense.paper}\n  {feint.defenses.usage(defense)}")
