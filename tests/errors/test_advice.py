"""What `mmguard check` advises for an exception that it meets."""

import pytest

from mmguard.errors import advice_for, cause

ARGUMENT = "__init__() got an unexpected keyword argument"
MERGE = "bbox_head={} in child config cannot inherit from base because it is a dict, but is of type"


def advises(error, name):
    return advice_for(error).endswith(cause(name).advice)


def caught(source, file):
    """Run code that appears to be in ``file``, and return its exception."""
    with pytest.raises(Exception) as raised:
        exec(compile(source, file, "exec"), {})
    return raised.value


@pytest.mark.parametrize(
    ("error", "name"),
    [
        (TypeError(f"FPN: {ARGUMENT} '_delete_'"), "needless-delete"),
        (TypeError(f"RPNHead: {ARGUMENT} 'anchor_scales'"), "config-of-1x"),
        (TypeError(f"RepeatDataset: {ARGUMENT} 'classes'"), "wrapper-settings"),
        (TypeError(f"ConcatDataset.{ARGUMENT} 'ann_file'"), "wrapper-settings"),
        (TypeError(f"RepeatDataset: CocoDataset: {ARGUMENT} 'metainfo'"), "metainfo-in-2x"),
        (TypeError(f"{ARGUMENT} 'classes'"), "classes-in-3x"),
        (TypeError(f"{ARGUMENT} 'data_preprocessor'"), "config-of-3x"),
        (TypeError(f"{ARGUMENT} 'img_prefix'"), "config-of-2x"),
        (KeyError("RTMDet is not in the models registry"), "config-of-3x"),
        (KeyError("RTMDetHed is not in the mmdet::model registry. Please"), "not-registered"),
        (KeyError("TextLoggerHook is not in the mmengine::hook registry. Please"), "config-of-2x"),
        (AssertionError("`mean` should have 1 or 3 values, to be compatible"), "many-channels"),
        (KeyError("isthing"), "no-isthing"),
        (KeyError("ann_info"), "annotations-in-test"),
        (KeyError("gt_semantic_seg"), "no-semantic-maps"),
        (KeyError("segm is not in results"), "no-mask-head"),
        (KeyError("metric mAP is not supported"), "wrong-metric"),
        (RuntimeError("selected index k out of range"), "few-candidates"),
        (ValueError("Expected more than 1 value per channel when training"), "single-sample"),
        (ValueError("Cannot infer dataset year from img_prefix"), "no-voc-year"),
        (TypeError(f"{MERGE} <class 'list'> in base config."), "base-has-list"),
        (TypeError(f"{MERGE} <class 'str'> in base config."), "base-has-other-type"),
        (FileNotFoundError('file "/a/absent.py" does not exist'), "no-config-file"),
        (KeyError("Duplicate key is not allowed among bases"), "key-in-two-bases"),
        (ImportError("Failed to import mine"), "custom-import-path"),
        (FileNotFoundError(2, "No such file or directory", "a.csv"), "wrong-path"),
    ],
    ids=str,
)
def test_the_message_chooses_the_cause(error, name):
    assert advises(error, name)


def test_the_traceback_chooses_the_cause():
    reader = "def _file2dict(): exec(compile('data_root', 'mine.py', 'exec'))\n_file2dict()"
    assert advises(caught(reader, "mmengine/config/config.py"), "base-variable")
    assert advises(caught("data_root", "my_head.py"), "missing-import")

    maps = "def _load_seg_map(): open('absent/1.png')\n_load_seg_map()"
    assert advises(caught(maps, "transforms/loading.py"), "no-semantic-folder")


def test_an_error_that_a_registry_raised_again_is_traced_to_its_start():
    source = (
        "def load_annotations(): {}['bbox']\n"
        "try: load_annotations()\n"
        "except KeyError as error: raise KeyError(f'MyDataset: {error}')"
    )
    assert advises(caught(source, "mine.py"), "missing-field")


def test_a_cause_is_named_only_on_strong_evidence():
    assert cause("no-isthing").cause in advice_for(KeyError("isthing"))
    assert advice_for(KeyError("metric mAP is not supported")) == cause("wrong-metric").advice
    assert advice_for(IndexError("Target 7 is out of bounds.")) == ""
    assert advice_for(caught("1 / 0", "my_head.py")) == ""
