"""Check one annotation file, without a config."""

from __future__ import annotations

from mmguard.check.project import Project
from mmguard.check.result import Result, merged
from mmguard.check.runner import Needs, all_checks, run_checks
from mmguard.data.summary import summarise
from mmguard.integrations.mmdet.framework import installed_framework


def survey(source, *needs):
    project = Project(installed_framework(), dict(model=dict(type="MaxIoUAssigner")))
    project.checked_splits, project.sources = lambda: [source.split], lambda split: [source]
    for outcome in run_checks(project, all_checks(Needs.ANNOTATIONS, *needs)):
        assert outcome.error is None
    tables = project.tables()
    result = Result("", merged(project.findings), list(map(summarise, tables)), verbose=True)
    return (tables[0] if tables else None), result
