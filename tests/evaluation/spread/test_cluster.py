import subprocess
import sys
from pathlib import Path

import pytest
import toy

import feint
from feint.evaluation.spread.place import Place


@pytest.mark.skipif(sys.platform != "linux", reason="network namespaces need Linux")
def test_on_a_real_cluster():
    """The cases and their driver run where there is no network but loopback."""
    import sealed_ray

    if (reason := sealed_ray.obstacle()) is not None:
        pytest.skip(reason)
    cases = ["-m", "pytest", "-q", "-p", "no:cacheprovider", str(Path(__file__).with_name("cluster_cases.py"))]
    ran = sealed_ray.run_sealed(cases, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=900)
    assert ran.returncode == 0 and "skipped" not in ran.stdout, ran.stdout


@pytest.mark.parametrize("address", ["local", "", "local://", "local://x:1", "http://x:8265", "x", "x:70000", True])
def test_addresses_that_name_no_running_cluster_are_refused(address):
    with pytest.raises(feint.InputError, match="never starts one"):
        Place.of(None, address)


def test_auto_cannot_lead_to_a_new_cluster(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    with pytest.raises(feint.InputError, match="cannot use 'local'"):
        Place.of(None, "auto")
    monkeypatch.setenv("RAY_ADDRESS", "head:6379")
    assert Place.of(None, "auto").ray == "head:6379"


def test_a_cluster_takes_a_type_of_device(monkeypatch):
    monkeypatch.delattr("feint.evaluation.spread.crew.open_crew")
    with pytest.raises(feint.InputError, match="cpu or cuda, not cuda:0,cuda:1"):
        feint.evaluate(toy.net(), toy.samples(), feint.Linf(0.1), device="cuda:0,cuda:1", ray="head:6379")
