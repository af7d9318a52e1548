from tests.behaviour.conftest import run

__all__ = ["run"]
