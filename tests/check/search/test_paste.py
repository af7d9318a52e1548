"""What is printed to paste gives, when pasted, the config that was tried."""

import shlex

from hypothesis import given, settings
from hypothesis import strategies as st

from mmguard.check.project import Project
from mmguard.check.search.paste import with_paste
from mmguard.config.read import ABSENT
from mmguard.config.tree import changed, entries, plain, same
from mmguard.findings import Code, Fix, Severity
from mmguard.integrations.mmdet.config_files import read_with_lineage, with_options
from mmguard.report.problems import problem
from tests.support.projects import SETUP

BASE = dict(a=dict(b=1, c=[dict(d=2, e=3), dict(f=4)]), g=dict(h=dict(i=5)), j=(dict(k=6),))
OWN = [{}, dict(a=dict(b=7)), dict(a=dict(c=[dict(d=8, m=9)]), n=1), dict(g=dict(h=dict(o=1)))]
VALUES = st.sampled_from(
    [
        ABSENT,
        None,
        0.5,
        "it's $HOME; a b",
        "1",
        (1,),
        ["x y"],
        dict(p=1),
        [dict(q=1), dict(r=(2, 3))],
    ]
)


def read(path):
    config, file = read_with_lineage(SETUP, str(path))
    return plain(dict(config.items())), file


@settings(max_examples=150)
@given(own=st.sampled_from(OWN), data=st.data())
def test_a_paste_gives_the_tried_config(tmp_path_factory, own, data):
    folder = tmp_path_factory.mktemp("paste")
    (folder / "base.py").write_text(f"model = {BASE!r}")
    text = "_base_ = 'base.py'\n" + f"model = {own!r}\n" * bool(own)
    (folder / "own.py").write_text(text)
    config, file = read(folder / "own.py")
    paths = st.sampled_from([path for path, _, _ in entries(config["model"], "model")])
    changes = {
        data.draw(paths): data.draw(VALUES),
        "model.new": data.draw(st.sampled_from([1, "a"])),
    }
    found = problem(Severity.ERROR, Code.BUILD_ERROR, "", fixes=[Fix(changes=changes)])
    paste = "\n".join(with_paste(Project(SETUP, config, file), found).fixes[0].paste)
    if paste.startswith("--cfg-options"):
        pasted = with_options(SETUP, config, shlex.split(paste.replace("\\\n", ""))[1:])
    else:
        (folder / "pasted.py").write_text(text + paste)
        pasted = read(folder / "pasted.py")[0]
    assert same(pasted, changed(config, changes)), paste
