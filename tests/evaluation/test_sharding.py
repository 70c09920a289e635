from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feint.core.limits import Limits
from feint.core.norms import Linf
from feint.core.settings import Settings
from feint.evaluation.sharding import ShardLayout, compute_memory_size, compute_shard_size
from feint.evaluation.workload import estimate_opaque_flops, estimate_pass_count, estimate_workload

SETTINGS = Settings(None, None, None, [0, 1], None, None, "cpu", None, 0, effort="standard")
SIZES = st.integers(1, 300)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(SIZES, SIZES, SIZES, st.booleans(), st.booleans(), st.sets(st.integers(0, 12)))
def test_replanning_keeps_completed_shards_and_covers_each_row_once(
    row_count, first_size, second_size, first_ramp, second_ramp, completed
):
    first = ShardLayout.shuffle(np.arange(row_count), 0).replan((), first_size, ramp=first_ramp)
    completed &= first.spans.keys()
    second = first.replan(completed, second_size, ramp=second_ramp)
    assert sorted(second.collect_rows(second.spans)) == list(range(row_count))
    assert all(second.spans[number] == first.spans[number] for number in completed)
    sizes = [len(span) for number, span in second.spans.items() if number not in completed]
    assert all(0 < size <= second_size for size in sizes)
    assert not (second_ramp and sizes) or sizes[0] == 1


def test_a_prefix_is_a_random_subset_and_ends_at_the_first_gap():
    layouts = [ShardLayout.shuffle(np.arange(100), seed).replan((), 10, ramp=False) for seed in range(400)]
    counts = np.bincount(np.concatenate([layout.get_rows(0) for layout in layouts]), minlength=100)
    assert 16 < counts.min() <= counts.max() < 64  # four standard deviations around 40
    assert layouts[0].find_prefix({0, 1, 3}) == [0, 1]


@pytest.mark.parametrize(
    ("device", "access", "flops", "value_count", "expected"),
    [
        ("cpu", "gradients", 2e7, 784, range(1000, 1025)),
        ("cpu", "gradients", 1.2e9, 3072, range(24, 61)),
        ("cuda:0,cuda:1", "gradients", 1.2e9, 3072, range(2000, 8193)),
        ("cpu", "scores", 1.2e9, 3072, range(1, 2)),
        ("cpu", "scores", estimate_opaque_flops(784), 784, range(15, 16)),
        ("cpu", "labels", estimate_opaque_flops(784), 784, range(3, 4)),
    ],
)
def test_shard_size_follows_the_cost_of_the_model(device, access, flops, value_count, expected):
    job_settings = replace(SETTINGS, device=device)
    workload = estimate_workload(job_settings, estimate_pass_count(job_settings, [Linf(0.1)], None, access), flops)
    assert compute_shard_size(compute_memory_size(value_count, device), workload, Limits()) in expected
