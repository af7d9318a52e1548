# Each target runs in a real MMDetection environment, which scripts/stack.py creates on first use.
PYTHON ?= python3
STACK = mmdet3
RUN = stack=$$($(PYTHON) scripts/stack.py $(STACK)) && PATH="$$stack/bin:$$PATH" PYTHONNOUSERSITE=1
# One more than two cores, as the tests of lost and slow ranks mostly wait.
WORKERS = -n 3 --dist worksteal

.PHONY: demo test test-2x test-3d test-new test-gpu lint benchmark

demo:
	@$(RUN) python -m mmguard demo $(ARGS)

test:
	@$(RUN) python -m pytest $(WORKERS) $(ARGS)

test-2x: STACK = mmdet2
test-2x:
	@$(RUN) python -m pytest $(WORKERS) tests/behaviour tests/check tests/two_x tests/ops \
		tests/diagnose -k "not (pulled_back or slow or stuck or falls_silent)" $(ARGS)

# That stack has Python 3.8, the oldest supported, so some of the core runs there too.
test-3d: STACK = mmdet3d
test-3d:
	@$(RUN) python -m pytest $(WORKERS) tests/three_d tests/behaviour \
		-k "three_d or exact or validation or other_collectives" $(ARGS)

# A recent torch has half-precision kernels and a GradScaler for the CPU, and another TCP store.
test-new: STACK = torch-new
test-new:
	@$(RUN) python -m pytest $(WORKERS) tests/ops tests/diagnose tests/test_torchrun.py \
		$(patsubst %,tests/behaviour/test_%.py,mixed_precision diagnosis ranks rollback) \
		-k "not (accumulation or pulled_back or four_ranks)" $(ARGS)

# In your own environment, which needs CUDA, torch, MMEngine, pytest and hypothesis.
test-gpu:
	@$(PYTHON) -m pytest tests/gpu tests/diagnose $(ARGS)
	@$(PYTHON) -m benchmarks.overhead plain

lint:
	@$(RUN) sh -c 'ruff check . && ruff format --check . && mypy'

benchmark:
	@$(RUN) python -m benchmarks.$(or $(NAME),overhead) $(ARGS)
