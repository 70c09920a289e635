import pytest
import torch

from feint.evaluation.spread import crew, packing


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """As each worker has. Sums over other numbers of threads round differently."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def in_process(monkeypatch):
    """Workers that are this process, with a change to each job as it arrives."""
    changes = []

    def run(self, errands, progress, can_overlap):
        held = {}
        for errand in reversed(list(errands)):
            if not held:
                held = {key: packing.unpack(packed()) for key, packed in errand.needs.items()}
                for change in changes:
                    change(held["job"].job)
            yield errand.number, packing.unpack(errand.work)(held, lambda *_: None)

    monkeypatch.setattr(crew.Crew, "run", run)
    monkeypatch.setattr(crew.Crew, "hire", lambda *_: 2)
    return changes
