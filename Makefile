# Each target runs in a real MMDetection environment, which scripts/stack.py creates on first use.
PYTHON ?= python3
RUN = stack=$$($(PYTHON) scripts/stack.py mmdet3) && PATH="$$stack/bin:$$PATH" PYTHONNOUSERSITE=1

.PHONY: demo test lint benchmark

demo:
	@$(RUN) python -m mmguard demo $(ARGS)

test:
	@$(RUN) python -m pytest -n 2 $(ARGS)

lint:
	@$(RUN) sh -c 'ruff check . && ruff format --check . && mypy'

benchmark:
	@$(RUN) python -m benchmarks.$(or $(NAME),overhead) $(ARGS)
