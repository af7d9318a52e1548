import pytest

from tests.support.common import GUARD, V2

ERROR, WARNING, NOTE = "error", "warning", "note"
HOOK = dict(GUARD, checked_iterations=0, diagnose=False)
only_3x = pytest.mark.skipif(V2, reason="is of MMDetection 3.x, or the same on both")
only_2x = pytest.mark.skipif(not V2, reason="is of MMDetection 2.x")


def fixed(recipe, *expected, says="", arguments=()):
    """Check that just this is found, and that nothing is once its tried advice is pasted."""
    result = recipe.check(*arguments)
    assert result.found == list(expected), result.findings
    assert says in result.text(expected[0][1])
    assert all(finding["tried"] for finding in result.findings), result.findings
    after = recipe.follow(result, *arguments)
    assert [item for item in after.found if item[0] != NOTE] == [], after.findings
    return result
