"""FastCocoMetric gives what CocoMetric gives."""

import copy
import json
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from mmdet.evaluation import CocoMetric
from mmdet.structures.mask import encode_mask_results
from mmengine import registry
from mmengine.logging import MMLogger
from pycocotools.cocoeval import COCOeval

import mmguard
from tests.support.made_up_coco import made_up, score
from tests.support.relatives import relative

ALL = ["bbox", "segm", "proposal"]


@pytest.fixture
def both(tmp_path, capsys, monkeypatch):
    """Compare all that the two return, log and print, and their tables before rounding."""
    monkeypatch.setattr(MMLogger, "isEnabledFor", lambda *_: True)

    def outcome(kind, content, samples, settings):
        file = tmp_path / "truth.json"
        file.write_text(json.dumps(content))
        metric = kind(**{"ann_file": str(file), "metric": ALL, **settings})
        capsys.readouterr()
        spy = mock.patch.object(
            COCOeval, "summarize", autospec=True, side_effect=COCOeval.summarize
        )
        with spy as summarize, mock.patch.object(MMLogger, "handle") as log:
            scores = score(metric, content, copy.deepcopy(samples))
        said = [call[0][0].getMessage() for call in log.call_args_list]
        said += [line for line in capsys.readouterr().out.splitlines() if "Average " in line]
        tables = [call[0][0].eval for call in summarize.call_args_list]
        return scores, said, tables

    def compare(content, samples, leaves=False, **settings):
        stock = outcome(CocoMetric, content, samples, settings)
        fast = outcome(mmguard.FastCocoMetric, content, samples, settings)
        assert repr(fast[0]) == repr(stock[0])
        assert stock[1] and any("leaves this" in line for line in fast[1]) == leaves
        if not leaves:
            assert fast[1] == stock[1] and len(fast[2]) == len(stock[2])
        for ours, theirs in zip(fast[2], stock[2]):
            for name in ("precision", "recall"):
                np.testing.assert_allclose(ours[name], theirs[name], rtol=0, atol=1e-12)
        return stock[0]

    return compare


@pytest.mark.parametrize("seed", range(4))
def test_boxes_masks_and_proposals(both, seed):
    scores = both(*made_up(seed), classwise=True)
    assert min(scores[f"coco/{key}"] for key in ("bbox_mAP", "segm_mAP", "AR@100")) > 0
    assert "coco/class 1_precision" in scores


@pytest.mark.parametrize(
    "settings",
    [
        dict(iou_thrs=[0.3, 0.5]),
        dict(iou_thrs=np.array([0.5, 0.75, 1.0])),
        dict(proposal_nums=(1, 3, 100)),
        dict(proposal_nums=(5, 2, 3, 9)),
        dict(metric_items=["AR@300", "mAP_75"], prefix="own"),
        dict(metric="bbox", sort_categories=True, classwise=True),
        dict(ann_file=None, classwise=True),
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_arguments(both, settings):
    assert both(*made_up(5), **settings)


@pytest.mark.parametrize("seed", range(4))
def test_a_match_with_the_id_0_does_not_count(both, seed):
    content, samples = made_up(seed)
    healthy = both(content, samples, metric="bbox")
    content["annotations"][0]["id"] = 0
    assert both(content, samples)["coco/bbox_mAP"] < healthy["coco/bbox_mAP"]


def test_ids_that_are_text_and_classes_that_are_left_out(both):
    content, samples = made_up(6)
    for items, key in ((content["images"], "id"), (content["annotations"], "image_id")):
        for item in items:
            item[key] = f"image {item[key]}"
    for sample in samples:
        sample["img_id"] = f"image {sample['img_id']}"
        sample["pred_instances"]["mask_scores"] = sample["pred_instances"]["scores"].flip(0)
    content["annotations"][1]["category_id"] = 999
    assert both(content, samples[:-1], classwise=True)["coco/segm_mAP"] > 0


def test_proposal_fast(both):
    """With a recent NumPy, stock needs the same number of boxes in each image."""
    assert both(*made_up(0, images=1), metric=["proposal_fast", "bbox"])["coco/AR@100"] > 0


def test_no_predictions(both):
    content, samples = made_up(0, predictions=0)
    assert both(content, samples) == {}


def test_no_annotations(both):
    content, samples = made_up(0)
    assert both(dict(content, annotations=[]), samples)["coco/bbox_mAP"] == -1


@pytest.mark.parametrize("fault", ["NaN", "text", "same annotation", "same category"])
def test_irregular_input_is_left_to_stock(both, fault):
    content, samples = made_up(0)
    if fault == "NaN":
        samples[0]["pred_instances"]["scores"][0] = float("nan")
    elif fault == "text":
        content["annotations"][0]["iscrowd"] = "0"
    elif fault == "same annotation":
        content["annotations"][-1]["id"] = content["annotations"][0]["id"]
    else:
        content["categories"].append(content["categories"][0])
    assert both(content, samples, leaves=True)


@pytest.mark.parametrize(
    ("image", "settings", "error", "words"),
    [
        (-5, {}, AssertionError, "Results do not correspond"),
        (None, dict(metric_items=["mAP_99"]), KeyError, "mAP_99.* is not supported"),
        (None, dict(metric="segm"), KeyError, "segm is not in results"),
    ],
)
def test_errors_are_stocks(tmp_path, image, settings, error, words):
    content, samples = made_up(0, masks=False)
    samples[0]["img_id"] = image or samples[0]["img_id"]
    (tmp_path / "truth.json").write_text(json.dumps(content))
    with pytest.raises(error, match=words):
        score(mmguard.FastCocoMetric(str(tmp_path / "truth.json"), **settings), content, samples)


@pytest.mark.parametrize("format_only", [False, True])
def test_it_writes_the_same_files(tmp_path, format_only):
    content, samples = made_up(1)
    found = []
    for kind in (CocoMetric, mmguard.FastCocoMetric):
        prefix = tmp_path / kind.__name__
        metric = kind(metric=ALL, outfile_prefix=str(prefix), format_only=format_only)
        scores = [score(metric, content, copy.deepcopy(samples)) for _ in range(2)]
        files = [prefix.with_suffix(f".{name}.json").read_text() for name in ("bbox", "segm")]
        found.append((scores, files))
    assert found[0] == found[1] and bool(scores[1]) != format_only


def test_masks_are_encoded_as_stock_does():
    from mmguard.integrations.mmdet.hotcoco_eval import encoded

    chance = np.random.default_rng(0)
    for shape in ((1, 1), (1, 6), (6, 1), (4, 5), (40, 50)):
        masks = [chance.random(shape) < share for share in (0, 0.02, 0.2, 0.5, 0.9, 1) * 10]
        assert list(map(encoded, masks)) == encode_mask_results(masks)


def test_masks_of_another_type_are_left_to_stock(both):
    content, samples = made_up(2)
    for found in (sample["pred_instances"] for sample in samples):
        found["masks"] = found["masks"].to(torch.uint8)
    assert both(content, samples, metric="segm")["coco/segm_mAP"] > 0


def test_without_its_library(monkeypatch):
    monkeypatch.setitem(sys.modules, "hotcoco", None)
    with pytest.raises(mmguard.GuardError, match=r"pip install --no-deps .hotcoco"):
        mmguard.FastCocoMetric()


@pytest.mark.parametrize("scope", ["mmdet", "mmyolo"])
@pytest.mark.parametrize("prefix", ["", "mmdet.", "mmguard."])
def test_every_scope_finds_both(scope, prefix):
    relative(f"{scope}.models")
    names = dict(METRICS="FastCocoMetric", OPTIM_WRAPPER_CONSTRUCTORS="MergedGroupsConstructor")
    for kind, name in names.items():
        with getattr(registry, kind).switch_scope_and_registry(scope) as scoped:
            assert scoped.scope == scope and scoped.get(prefix + name) is getattr(mmguard, name)
