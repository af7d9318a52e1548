# Each target runs in a real MMDetection environment, which scripts/stack.py creates on first use.
PYTHON ?= python3
STACK = mmdet3
RUN = stack=$$($(PYTHON) scripts/stack.py $(STACK)) && PATH="$$stack/bin:$$PATH" PYTHONNOUSERSITE=1
# One more than two cores, as the tests of lost and slow ranks mostly wait.
WORKERS = -n 3 --dist worksteal

# Those that need torch alone, and those written for both generations of MMDetection.
TORCH_ONLY = $(patsubst %,tests/diagnosis/test_%.py,checked_ops legal_calls nan_tracing) \
	tests/distributed/test_store.py
TRAINING = $(patsubst %,tests/training/test_%.py,training amp oom validation)
AS_ON_A_GPU = tests/diagnosis/test_as_on_a_gpu.py tests/training/test_bce.py tests/training/test_counts.py
DIAGNOSIS = $(patsubst %,tests/diagnosis/test_%.py,verdicts replay advice)
BOTH = $(TRAINING) $(DIAGNOSIS) $(AS_ON_A_GPU) tests/diagnosis/test_compiled_ops.py \
	tests/rollback/test_rollback.py tests/rollback/test_trials.py \
	tests/training/test_false_stops.py tests/distributed/test_rank*.py \
	tests/integrations/test_*.py tests/report/test_interruptions.py tests/released \
	tests/check tests/data tests/ops tests/explain/test_work_dir_runs.py
ON_THE_OLDEST = tests/integrations/oldest tests/integrations/mmcv1/test_sampling.py \
	$(addprefix tests/training/test_training.py::test_,healthy_run_is_untouched skip_is_exact \
		a_drop_is_exact safe_ops_train_as_their_twins) \
	$(addprefix tests/diagnosis/test_verdicts.py::test_,an_image_with_an_extreme_value_is_named \
		a_bad_index_stops_the_run_at_once) \
	tests/diagnosis/test_replay.py::test_a_head_that_is_too_small_and_the_config_that_mends_it \
	tests/check/test_fix.py::test_from_a_failing_set_up_to_a_perfect_score \
	tests/check/test_boxes_reach_the_loss.py::test_strides_that_are_not_those_of_the_features \
	tests/ops/test_old_versions.py::test_twins_of_mmdet_2_15
ON_THE_FORKS = tests/training/test_training.py tests/training/test_validation.py \
	tests/diagnosis/test_replay.py tests/check/test_fix.py tests/check/test_hook.py \
	tests/check/test_mistakes.py tests/integrations/mmengine/test_testing.py \
	tests/ops/test_misuse.py tests/distributed/test_ranks.py::test_two_ranks

.PHONY: demo test test-slow test-2x test-3d test-new test-old test-detectron2 test-onedl test-gpu lint benchmark

demo:
	@$(RUN) python -m mmguard demo $(ARGS)

test:
	@$(RUN) python -m pytest $(WORKERS) -m "not slow" $(ARGS)

test-slow:
	@$(RUN) python -m pytest $(WORKERS) -m slow $(ARGS)

test-2x: STACK = mmdet2
test-2x:
	@$(RUN) python -m pytest $(WORKERS) $(BOTH) $(TORCH_ONLY) tests/integrations/mmcv1 \
		-k "not (pulled_back or a_slow_rank or stuck or falls_silent)" $(ARGS)

test-3d: STACK = mmdet3d
test-3d:
	@$(RUN) python -m pytest $(WORKERS) tests/integrations/mmdet3d $(TRAINING) \
		tests/distributed/test_ranks.py -k "mmdet3d or exact or validation or other_collectives" $(ARGS)

# A recent torch has half-precision kernels and a GradScaler for the CPU, and another TCP store.
# Tests of the guard's own logic, which is the same on every torch, are left to `make test`.
test-new: STACK = torch-new
test-new:
	@$(RUN) python -m pytest $(WORKERS) tests/ops $(TORCH_ONLY) $(AS_ON_A_GPU) \
		tests/integrations/pytorch tests/gpu/test_amp.py tests/training/test_amp.py \
		tests/diagnosis/test_verdicts.py tests/distributed/test_torchrun.py \
		tests/integrations/test_user_code.py \
		$(addprefix tests/distributed/test_ranks.py::test_,two_ranks other_collectives_in_forward \
			static_graph mixed_precision a_healthy_run_is_untouched \
			ranks_that_cannot_connect_to_each_other_skip_together) \
		$(addprefix tests/rollback/test_rollback.py::test_,all_state_goes_back_to_before_it_began \
			the_loss_scale_goes_back a_healthy_run_is_untouched_by_snapshots) \
		tests/training/test_false_stops.py::test_a_fixed_loss_scale_that_overflows_now_and_then \
		-k "not each_function_may_raise" $(ARGS)

# First the core, with the OpenMMLab packages hidden. Then MMDetection 2.15, and older releases.
test-old: STACK = oldest
test-old:
	@$(RUN) WITHOUT_OPENMMLAB=1 python -m pytest $(WORKERS) $(TORCH_ONLY) tests/integrations/pytorch \
		tests/integrations/oldest/test_without_openmmlab.py tests/explain \
		tests/ops/test_old_versions.py tests/distributed/test_votes.py \
		tests/training/test_introduction.py tests/test_patches.py \
		-k "not (real_logs or each_function_may_raise and faulty)" $(ARGS)
	@$(RUN) python -m pytest $(WORKERS) $(ON_THE_OLDEST) $(ARGS)

test-detectron2: STACK = detectron2
test-detectron2:
	@$(RUN) python -m pytest $(WORKERS) tests/integrations/detectron2 $(ARGS)

test-onedl: STACK = onedl
test-onedl:
	@$(RUN) python -m pytest $(WORKERS) $(ON_THE_FORKS) -m "not slow" $(ARGS)

# In your own environment, with torch, pytest and requirements.txt. DEVICE=cpu rehearses it.
test-gpu:
	@DEVICE=$(DEVICE) $(PYTHON) -m tests.gpu $(ARGS)

lint:
	@$(RUN) sh -c 'ruff check . && ruff format --check . && mypy'

benchmark:
	@$(RUN) python -m benchmarks.$(or $(NAME),overhead) $(ARGS)
