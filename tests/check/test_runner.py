"""The order of the checks, and what becomes of an error in one."""

from mmguard.check.failures import failing_as
from mmguard.check.project import Project, cached
from mmguard.check.runner import Needs, check, run_checks
from mmguard.findings import Code, Severity
from mmguard.report.problems import problem
from tests.support.projects import SETUP


def run(*checks):
    project = Project(SETUP, {})
    project.checked_splits = lambda: ["train", "val"]
    return project, list(run_checks(project, checks))


def passing(title, needs, **options):
    return check(title, needs, **options)(lambda *arguments: ())


def test_checks_run_in_the_order_of_what_they_need():
    batch = passing("batch", Needs.SAMPLES)
    late = passing("late", Needs.SETTINGS, after=[batch])
    _, outcomes = run(late, batch, passing("model", Needs.MODEL), passing("config", Needs.SETTINGS))
    assert [outcome.title for outcome in outcomes] == ["config", "model", "batch", "late"]


def test_an_error_in_the_data_holds_back_the_experiments_of_its_split():
    @check("files", Needs.ANNOTATIONS)
    def files(project):
        yield problem(Severity.ERROR, Code.ID_TYPE, "ids", splits=("val",))

    project, outcomes = run(files, passing("{}", Needs.SAMPLES, splits=["train", "val"]))
    assert [outcome.title for outcome in outcomes] == ["files", "train"]
    assert len(project.omissions()) == 1


def test_a_check_that_raises_keeps_its_findings_and_costs_only_what_requires_it():
    @check("first", Needs.SAMPLES)
    def first(project):
        yield problem(Severity.NOTE, Code.CLASS_EMPTY, "a class")
        raise ZeroDivisionError

    second = passing("second", Needs.SAMPLES, requires=first)
    project, outcomes = run(first, second, passing("third", Needs.SAMPLES, after=[first]))
    assert [outcome.title for outcome in outcomes if not outcome.error] == ["third"]
    assert [finding.code for finding in project.findings] == [Code.CLASS_EMPTY]


def test_an_input_that_fails_is_built_once_and_reported_once():
    calls = []

    @cached
    def model(project):
        calls.append(project)
        with failing_as(Code.BUILD_ERROR, "the model cannot be built", "model"):
            raise TypeError

    project, _ = run(*(check(title, Needs.MODEL)(model) for title in ("one", "other")))
    assert len(calls) == 1 and [finding.code for finding in project.findings] == [Code.BUILD_ERROR]
    assert list(project.unchecked.values()) == [["other"]]
