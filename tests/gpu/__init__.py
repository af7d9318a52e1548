"""What a GPU shows: `make test-gpu`.

test_mmengine_* and test_mmdet need CUDA and those packages. The others need only torch, and
rehearse on a CPU where there is no CUDA.
"""
