"""Write the fixtures of the feint version on PYTHONPATH. See README.md.

Usage: python -m frozen.generate COMMIT RUN_FORMAT
"""

import contextlib
import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import feint
from frozen import jobs, snapshots


def write_runs(directory, run_format):
    expected = {}
    for name, run in jobs.list_runs(run_format).items():
        run(out=directory / name)
        expected[name] = snapshots.snapshot_run(directory / name)
    if "unfinished" in expected:  # the state after an interrupt during the last shard
        for name in ("shards/00002.npz", "samples.csv", "summary.json"):
            (directory / "unfinished" / name).unlink()
        shutil.rmtree(directory / "unfinished/images")
    return expected


def write_trained_models(directory):
    expected = {}
    for name in ("sequential", "residual"):
        jobs.train_model(name, directory / name)
        expected[name] = snapshots.snapshot_trained_model(directory / name)
    return expected


def write_fitted_attacks(directory):
    attacks, linf, expected = feint.attacks, feint.Linf(jobs.EPS), {}
    for attack, threat in [
        (attacks.Universal(epochs=1), linf),
        (attacks.AdversarialPatch(epochs=1), feint.Patch(3)),
        (attacks.AdvGAN(epochs=1, width=1), linf),
        (attacks.ATN(epochs=1, width=1), linf),
        (attacks.GAP(epochs=1, width=1), linf),
        (attacks.UAN(epochs=1, width=1, latent=2), linf),
        (attacks.Latent(epochs=1, width=1, latent=2), feint.L2()),
        (attacks.Natural(epochs=1, width=1, latent=2), feint.L2()),
    ]:
        path = directory / f"{type(attack).__name__}.safetensors"
        attack.fit(jobs.SEQUENTIAL, jobs.IMAGES, threat, limit=16).save(path)
        expected[path.name] = snapshots.snapshot_fitted_attack(path)
    return expected


def write_fitted_defenses(directory):
    defenses, expected = feint.defenses, {}
    directory.mkdir()
    for defense in [
        defenses.Autoencoder(width=1),
        defenses.GuidedDenoiser(width=1),
        defenses.AnalysisBySynthesis(latent=2, steps=2, width=2),
        defenses.MagNet(0.2, width=1),
        defenses.ActivationDetector(0.2, width=1),
        defenses.LabelRestorer(0.2, width=1),
        defenses.KernelDensity(0.2, masks=4),
        defenses.LID(0.2, neighbours=3, samples=10),
        defenses.PCA(0.2, components=2),
        defenses.FeatureSqueezing(0.2),
    ]:
        path = directory / f"{type(defense).__name__}.safetensors"
        defense.fit(jobs.SEQUENTIAL, jobs.IMAGES, feint.Linf(0.1), epochs=1).save(path)
        expected[path.name] = snapshots.snapshot_fitted_defense(path)
    return expected


def write_reprogramming(directory):
    return {"frame": snapshots.to_json(jobs.reprogram_model(directory / "frame").to_dict())}


def write_studies(directory):
    return {"noise": jobs.run_study(directory / "noise").to_dict()}


def write_tournaments(directory):
    return {
        rules: snapshots.snapshot_standings(jobs.play_tournament(rules, directory / rules))
        for rules in ("nips2017", "nips2018")
    }


def write_exported_entries(directory):
    feint.tournament.export("entries.toml", directory)
    pickled = feint.tournament.Defender(feint.io.load_model(jobs.SEQUENTIAL).net, [feint.defenses.BitDepth(5)])
    feint.tournament.export({"pickled": pickled}, directory)
    expected = {}
    for path in sorted(directory.iterdir()):
        script = path / "run.sh"  # holds the absolute path of the exporting interpreter
        script.write_text(script.read_text().replace(shlex.quote(sys.executable), "python3"))
        expected[path.name] = snapshots.snapshot_exported_entry(path, os.environ | {"FEINT_PYTHON": sys.executable})
    return expected


def write_fixtures(root, run_format):
    writers = {"runs": lambda directory: write_runs(directory, run_format)}
    if run_format >= 2:
        writers |= {
            "trained_models": write_trained_models,
            "fitted_attacks": write_fitted_attacks,
            "fitted_defenses": write_fitted_defenses,
            "reprogramming": write_reprogramming,
            "studies": write_studies,
            "tournaments": write_tournaments,
            "exported_entries": write_exported_entries,
        }
    root.mkdir(parents=True, exist_ok=True)
    for category, write in writers.items():
        if not (root / category).exists():
            lines = [f"{json.dumps(name)}: {json.dumps(values)}" for name, values in write(root / category).items()]
            (root / f"{category}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for pattern in ("*.html", "*.svg", ".lock"):  # never read back
        for path in root.rglob(pattern):
            path.unlink()


if __name__ == "__main__":
    with contextlib.chdir(snapshots.INPUTS):
        write_fixtures(Path("../stored", sys.argv[1]), int(sys.argv[2]))
