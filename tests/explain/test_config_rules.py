"""The rules of `mmguard check` are applied to the config in a log, and order the causes."""

import json

import pytest

from tests.explain.logs import causes, errors, said, traceback

NAN = traceback("ValueError: matrix contains invalid numeric entries")
CONFIG = """\
model = dict(
    type='RetinaNet',
    data_preprocessor=dict(std=[58.0, 57.0, 57.0]),
    backbone=dict(type='ResNet', norm_eval=True, init_cfg=dict(checkpoint='r50.pth')),
    bbox_head=dict(type='RetinaHead', reg_decoded_bbox=True, loss_bbox=dict(type='GIoULoss')))
optim_wrapper = dict(optimizer=dict(lr=0.001, type='AdamW'))
train_dataloader = dict(batch_size=16, dataset=dict(type='VOCDataset'))
load_from = None
"""
NO_WEIGHTS = CONFIG.replace(", init_cfg=dict(checkpoint='r50.pth')", "")
FORMS = {
    "logged": lambda config: said(f"Config:\n{config}", 3) + NAN,
    "pasted": lambda config: f"It won't train (why?)\n{NAN}My config:\n{config}Thanks!",
    "on one line": lambda config: " ".join(config.split()) + "\n" + NAN,
    "in a JSON log": lambda config: json.dumps(dict(config=config)) + "\n" + NAN,
}


def seen(log):
    """Return the causes that something in the log speaks for."""
    (error,) = errors(log)
    return [name for name, fix in zip(causes(error), error.fixes) if fix.evidence]


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (CONFIG.replace("57.0]", "0]"), ["zero-std"]),
        (NO_WEIGHTS, ["frozen-norm"]),
        (CONFIG.replace("reg_decoded_bbox=True, ", ""), ["undecoded-iou"]),
        (CONFIG.replace("lr=0.001", "lr=0.02"), ["diverged"]),
        (CONFIG, []),
        (CONFIG.replace("lr=0.001", "lr=1e-09"), []),
        (NO_WEIGHTS.replace("load_from = None", "load_from = 'coco.pth'"), []),
        (NO_WEIGHTS.replace("load_from = None", ""), []),
    ],
    ids=["std", "frozen", "IoU", "lr", "correct", "low lr", "weights", "weights not shown"],
)
def test_a_broken_rule_is_evidence(form, config, expected):
    assert seen(form(config)) == expected
