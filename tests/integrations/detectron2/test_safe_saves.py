"""The tests of interrupted saves, with Detectron2's checkpointers."""

from tests.training import test_safe_saves as saves

test_kills_and_failed_writes = saves.test_kills_and_failed_writes_at_any_moment
test_a_healthy_save = saves.test_a_healthy_save_leaves_what_stock_leaves
