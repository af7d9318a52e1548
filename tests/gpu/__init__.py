"""What only a GPU shows: `make test-gpu`. All but test_mmdet need only torch and MMEngine."""
