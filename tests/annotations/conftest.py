from tests.preflight.conftest import as_a_process_of_its_own, exports, project

__all__ = ["as_a_process_of_its_own", "exports", "project"]
