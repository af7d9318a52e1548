"""One suite for both generations of MMDetection: `make test` and `make test-2x` run it."""
