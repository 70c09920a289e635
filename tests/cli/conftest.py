import shlex

import pytest
import toy

from feint.cli import main


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """A function from a command line to its exit status, stdout and stderr, in a directory with the toy files."""
    monkeypatch.chdir(tmp_path)
    toy.write(tmp_path)
    return lambda line: (main(shlex.split(line)), *capfd.readouterr())
