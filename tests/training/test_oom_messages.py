"""What is made of a GPU's figures. tests/gpu has the real ones."""

import pytest

from mmguard.training.oom import Memory, is_out_of_memory, memory_hint, tight

GIB = 2**30
ROOMY, FULL = (Memory("cuda:0", 3 * GIB, peak * GIB, 16 * GIB, 16 * GIB) for peak in (8, 15))


@pytest.mark.parametrize(
    ("error", "survivable"),
    [
        (RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB (GPU 0; ..."), True),
        (MemoryError(), True),
        # These come from outside torch's allocator, and may leave the device in any state.
        (RuntimeError("CUDA error: out of memory"), False),
        (MemoryError("std::bad_alloc: cudaErrorMemoryAllocation: out of memory"), False),
    ],
)
def test_only_a_clean_refusal_is_survived(error, survivable):
    assert is_out_of_memory(error) == survivable
    assert "peak of 8.00 GiB, of 16.00 GiB" in memory_hint(error, ROOMY, sparse=False)[0]


@pytest.mark.parametrize(
    ("memory", "sparse", "hinted"),
    [(ROOMY, False, False), (ROOMY, True, True), (FULL, False, True)],
)
def test_an_index_error_is_suspect_only_in_a_sparse_model_or_a_full_memory(memory, sparse, hinted):
    assert bool(memory_hint(IndexError("index out of bounds"), memory, sparse)) == hinted


def test_other_processes_count_against_the_capacity():
    shared = ROOMY._replace(capacity=int(8.5 * GIB))
    assert shared.is_tight and not ROOMY.is_tight
    finding = tight(shared)
    assert "94%" in finding.subject and "this process can have 8.50 GiB" in finding.details[0]
