from tests.check.conftest import as_a_process_of_its_own, exports, project, recipe

__all__ = ["as_a_process_of_its_own", "exports", "project", "recipe"]
