import copy
import pickle
import sys

import numpy as np
import pytest
import torch
from torch import nn

from feint.io import fingerprint_data, fingerprint_model, prepare
from feint.io.fingerprint import fingerprint
from feint.io.models.script import import_script

X = torch.linspace(0, 1, 12).view(3, 4)


def digest(net, x=None, **options):
    return fingerprint_model(prepare(net, X, **options)[0], x)


def layers(activation):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), activation, nn.Linear(4, 3))


@pytest.mark.parametrize("x", [None, X])
def test_a_module(x):
    net = layers(nn.LeakyReLU(0.1))
    assert digest(net.train(), x) == digest(copy.deepcopy(net).eval(), x)
    nudged = copy.deepcopy(net)
    nudged[0].weight.data[0, 0] += 1e-6
    hooked = copy.deepcopy(net)
    hooked.register_forward_pre_hook(lambda module, inputs: inputs[0].round())
    others = [net, nudged, hooked, layers(nn.LeakyReLU(0.1001)), layers(nn.Tanh())]
    digests = [digest(other, x) for other in others]
    digests += [digest(net, x, bounds=(0, 2)), digest(net, x, mean=0.1), digest(net, x, std=0.1)]
    assert len(set(digests)) == len(digests)


def test_code_and_what_it_closes_over():
    def make(scale):
        weight = np.eye(4) * scale
        return lambda x: x.numpy() @ weight

    class One(nn.Module):
        def forward(self, x):
            return x + 1

    before = digest(One())
    One.forward = lambda self, x: x + 2
    assert digest(One()) != before
    assert digest(make(1)) == digest(make(1)) != digest(make(1.0001))
    assert digest(lambda x: x.sin()) != digest(lambda x: x.cos())


def test_answers_cover_what_cannot_be_looked_into():
    class Opaque:
        __slots__ = ("scale",)

        def __call__(self, x):
            return x * self.scale

    net, digests = Opaque(), []
    for net.scale in (1, 1 + 1e-6, 2):
        digests.append(digest(net, X))
    assert digests[0] == digests[1] != digests[2]


def test_randomness_and_counters_do_not_count():
    calls = []

    def net(x):
        calls.append(len(x))
        return x + torch.randn_like(x) + torch.tensor(np.random.default_rng().normal(size=x.shape))

    assert digest(net, X) == digest(net, X)


def test_data(task, tmp_path):
    np.savez(tmp_path / "d.npz", x=task.pixels.numpy(), y=task.y.numpy())
    changed = task.x
    changed[-1, -1, -1, -1] = 0
    forms = [tmp_path / "d.npz", (task.x, task.y), (changed, task.y), (task.x, task.y.flip(0)), task.x]
    forms.append((task.x.bfloat16(), task.y))
    one, *others = (fingerprint_data(prepare(task.net, form)[1]) for form in forms)
    assert one == others[0]
    assert len(set(others)) == len(others)


PORTABLE_DIGEST = "51f08ef3f281b74ee45f0c65e2d9433404b0c8da5c4a0f7b1bc8893bf2aa320d"
LEGACY_DIGEST = "ed4a9c9780eff3e332ea80de7c3fdb64f4d3b0df4d1e1a33c9b41775008a8bad"  # commit ead3772, Python 3.14
SCRIPT = """
first, second = lambda x: x - 1, lambda x: 1 - x


def net(x, *, scale=2):
    import math

    while len(x) in {5, 6}:
        x = x[:, :3]
    return [first(row) * scale / math.pi for row in x[:, :3]], f"{x!r:>5}"
"""


@pytest.fixture
def load_script(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def load(source, name):
        (tmp_path / name).write_text(source)
        return import_script(tmp_path / name)

    return load


def test_the_digest_of_code_is_the_same_in_every_python_version(load_script):
    assert str(fingerprint(load_script(SCRIPT, "model.py").net)) == PORTABLE_DIGEST


def test_a_legacy_digest_of_bytecode_is_accepted_for_the_same_code_only(load_script):
    current = fingerprint(load_script(SCRIPT, "model.py").net)
    assert current == LEGACY_DIGEST and pickle.loads(pickle.dumps(current)) == LEGACY_DIGEST
    assert fingerprint(load_script(SCRIPT.replace("x - 1", "x + 1"), "other.py").net) != LEGACY_DIGEST


def test_bytecode_from_another_interpreter_gives_the_legacy_digest(load_script, monkeypatch, tmp_path):
    (tmp_path / "python3.14").symlink_to(sys.executable)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("sysconfig.get_python_version", lambda: "3.16")
    assert fingerprint(load_script(SCRIPT, "model.py").net) == LEGACY_DIGEST


def test_layout_does_not_count_and_every_other_edit_does(load_script):
    edits = [
        ("x - 1", "x + 1"),
        ("first(row)", "second(row)"),
        ("{5, 6}", "{0, 6}"),
        (" in {", " not in {"),
        (":>5", ""),
    ]
    sources = [SCRIPT, "# Comment\n" + SCRIPT.replace(" * ", "*"), *(SCRIPT.replace(*edit) for edit in edits)]
    original, *others = (str(fingerprint(load_script(text, f"m{index}.py").net)) for index, text in enumerate(sources))
    assert original == others[0] and len(set(others)) == len(others)


def test_a_file_that_was_edited_after_its_import_does_not_stand_for_the_loaded_code(load_script):
    stale, edited = (load_script(source, "model.py").net for source in (SCRIPT, SCRIPT.replace("* scale", "+ scale")))
    assert fingerprint(stale) != fingerprint(edited)
