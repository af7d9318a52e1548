"""A config's text is read, and never run."""

import pytest

from mmguard.config.read import ABSENT, find_config, parse_config, read_config

DUMP = """\
model = dict(
    backbone=dict(depth=50, out_indices=(0, 1)),  # a (comment
    name='a ) b',
    weights={'cls': -1.5})
gpu_ids = range(0, 4)
load_from = None
work_dir = 'C:\\data'
"""
SETTINGS = dict(
    model=dict(backbone=dict(depth=50, out_indices=(0, 1)), name="a ) b", weights={"cls": -1.5}),
    gpu_ids=range(4),
    load_from=None,
    work_dir="C:\\data",
)


def test_a_dump(tmp_path):
    (tmp_path / "a.py").write_text(DUMP)
    assert read_config(tmp_path / "a.py") == parse_config(DUMP) == SETTINGS
    assert read_config(tmp_path / "none.py") == read_config(tmp_path) == {}


def test_code_is_not_run(tmp_path):
    mark = tmp_path / "ran"
    text = f"a = [1, open({str(mark)!r}, 'w')]\nb = range(n)"
    assert parse_config(text) == find_config(text) == dict(a=[1, ABSENT], b=ABSENT)
    assert not mark.exists()


@pytest.mark.parametrize("text", [DUMP[:40], "a = <class 'X'>", "a = {[1]: 2}", "a = \0"])
def test_text_that_is_no_config(text):
    assert parse_config(text) == {}


def test_settings_are_found_among_prose():
    report = f"It won't train (see below).\ndata = dict(train=dict(\n...\n{DUMP}Thanks!"
    assert find_config(report) == SETTINGS
    assert find_config(" ".join(DUMP.replace("# a (comment", "").split())) == SETTINGS


def test_a_stored_config_is_read_and_never_run(tmp_path):
    text = f"a = dict(b=[1, (2, -3.5)], c={{'d': None}})\ne = open({str(tmp_path / 'ran')!r}, 'w')"
    assert parse_config(text) == dict(a=dict(b=[1, (2, -3.5)], c=dict(d=None)), e=ABSENT)
    assert parse_config("a = <class 'X'>") == {} and not (tmp_path / "ran").exists()
