# The metric needs hotcoco: see docs/speed.md.
_base_ = "./rtmdet_tiny_guarded.py"

val_evaluator = dict(type="FastCocoMetric")
test_evaluator = dict(type="FastCocoMetric")
optim_wrapper = dict(constructor="MergedGroupsConstructor")
