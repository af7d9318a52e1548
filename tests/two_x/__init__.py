"""What only MMDetection 2.x has: `make test-2x`."""
