# Each target runs in a real MMDetection environment, which scripts/stack.py creates on first use.
PYTHON ?= python3
STACK = mmdet3
RUN = stack=$$($(PYTHON) scripts/stack.py $(STACK)) && PATH="$$stack/bin:$$PATH" PYTHONNOUSERSITE=1
# One worker more than two cores, as the tests of lost and slow ranks mostly wait.
# Each target selects by markers, which pyproject.toml describes.
PYTEST = python -m pytest -n 3 --dist worksteal
REPEATED = not once and not sweep
# Without cached bytecode, each of the many processes that the tests start would compile again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-2x test-3d test-new test-old test-detectron2 test-audit \
	test-onedl test-sweep test-gpu lint benchmark

demo:
	@$(RUN) python -m mmguard demo $(ARGS)

test:
	@$(RUN) $(PYTEST) -m "not slow and not sweep" $(ARGS)

test-slow:
	@$(RUN) $(PYTEST) -m "slow and not sweep" $(ARGS)

test-2x: STACK = mmdet2
test-2x:
	@$(RUN) $(PYTEST) -m "mmdet2 and $(REPEATED)" $(ARGS)

test-3d: STACK = mmdet3d
test-3d:
	@$(RUN) $(PYTEST) -m "mmdet3d and $(REPEATED)" $(ARGS)

# A recent torch has half-precision kernels and a GradScaler for the CPU, and another TCP store.
test-new: STACK = torch-new
test-new:
	@$(RUN) $(PYTEST) -m "torch_new and $(REPEATED)" $(ARGS)

# First the core, with the OpenMMLab packages hidden. Then MMDetection 2.15, and older releases.
test-old: STACK = oldest
test-old:
	@$(RUN) WITHOUT_OPENMMLAB=1 $(PYTEST) -m "core and $(REPEATED)" $(ARGS)
	@$(RUN) $(PYTEST) -m "oldest and $(REPEATED)" $(ARGS)

test-detectron2: STACK = detectron2
test-detectron2:
	@$(RUN) $(PYTEST) -m detectron2 $(ARGS)

# Without torch, and with Firefox.
test-audit: STACK = audit
test-audit:
	@$(RUN) $(PYTEST) -m audit $(ARGS)

test-onedl: STACK = onedl
test-onedl:
	@$(RUN) $(PYTEST) -m "onedl and $(REPEATED)" $(ARGS)

# The other targets make only the entry points of the error boundary raise. This one makes every
# function raise. Run it after a change to the boundary or to the code that a training run calls.
test-sweep:
	@$(RUN) $(PYTEST) -m sweep $(ARGS)
	@$(MAKE) --no-print-directory test-2x REPEATED=sweep

# In your own environment, with torch, pytest and requirements.txt. DEVICE=cpu rehearses it.
test-gpu:
	@DEVICE=$(DEVICE) $(PYTHON) -m tests.gpu $(ARGS)

lint:
	@$(RUN) sh -c 'ruff check . && ruff format --check . && mypy'

benchmark:
	@$(RUN) python -m benchmarks.$(or $(NAME),overhead) $(ARGS)
