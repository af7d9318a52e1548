# Each target runs in a real MMDetection environment, which scripts/stack.py creates on first use.
PYTHON ?= python3
STACK = mmdet3
RUN = stack=$$($(PYTHON) scripts/stack.py $(STACK)) && PATH="$$stack/bin:$$PATH" PYTHONNOUSERSITE=1

.PHONY: demo test test-3d test-new lint benchmark

demo:
	@$(RUN) python -m mmguard demo $(ARGS)

test:
	@$(RUN) python -m pytest -n 2 $(ARGS)

# That stack has Python 3.8, the oldest supported, so the core tests run there too.
test-3d: STACK = mmdet3d
test-3d:
	@$(RUN) python -m pytest -n 2 tests/three_d tests/ops tests/test_skips.py $(ARGS)

# A recent torch has half-precision kernels and a GradScaler for the CPU.
test-new: STACK = torch-new
test-new:
	@$(RUN) python -m pytest -n 2 tests/test_mixed_precision.py tests/ops tests/test_skips.py $(ARGS)

lint:
	@$(RUN) sh -c 'ruff check . && ruff format --check . && mypy'

benchmark:
	@$(RUN) python -m benchmarks.$(or $(NAME),overhead) $(ARGS)
