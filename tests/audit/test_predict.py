"""Predictions of real, shrunk detectors, their labels, and when they are kept."""

import json
import os
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from mmguard.audit.evaluation import evaluate
from mmguard.audit.kept import FOLDER
from mmguard.audit.predict import predict
from mmguard.cli.progress import progress_line
from mmguard.demo.drawn import CLASSES
from mmguard.findings import GuardError
from mmguard.integrations.mmdet.inference import Detector
from tests.support.common import V2
from tests.support.detectors import small_model, tiny_ssd
from tests.support.projects import coco_set, voc_set
from tests.support.recipes import TRAIN_SET, Recipe

pytestmark = pytest.mark.mmdet2


@pytest.fixture
def recipe(tmp_path, clean, coco, monkeypatch):
    monkeypatch.delenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD")
    configs = "mmcv.utils.config" if V2 else "mmengine.config.config"  # yapf is slow
    monkeypatch.setattr(f"{configs}.FormatCode", lambda text, **style: (text, False), raising=False)
    torch.manual_seed(0)
    made = Recipe(tmp_path / "my data", clean)
    made.config["model"] = tiny_ssd()
    return made


@pytest.fixture
def work(monkeypatch):
    """Counts the models that are built, and the images that go through them."""
    done, load, run = SimpleNamespace(models=0, images=0), Detector.load, Detector._run

    def counting_load(detector, checkpoint):
        done.models += 1
        return load(detector, checkpoint)

    def counting_run(detector, samples):
        done.images += len(samples)
        return run(detector, samples)

    monkeypatch.setattr(Detector, "load", counting_load)
    monkeypatch.setattr(Detector, "_run", counting_run)
    return done


def audit(recipe, weights=None, **options):
    weights = weights or recipe.checkpoint()
    return predict(str(recipe.save()), str(weights), **options)


def assert_same(one, other):
    for ours, theirs in zip(one.splits, other.splits):
        assert list(ours.images.ids) == list(theirs.images.ids)
        np.testing.assert_array_equal(ours.images.scales, theirs.images.scales)
        for mine, its in zip(ours.predictions, theirs.predictions):
            np.testing.assert_array_equal(mine, its)


def enlarge(recipe, number):
    """Give one image another size and shape, so that it is resized and its batch is padded."""
    Image.open(recipe.image(number)).resize((256, 96)).save(recipe.image(number))
    recipe.content["images"][number]["width"] = 256
    for box in recipe.boxes:
        if box["image_id"] == number:
            box["bbox"][0::2] = [2 * side for side in box["bbox"][0::2]]


@pytest.mark.oldest
@pytest.mark.torch_new
def test_the_val_map_is_that_of_the_runs_own_metric(recipe):
    enlarge(recipe, 3)
    recipe.boxes[0]["iscrowd"] = 1
    recipe.train["pipeline"][2]["keep_ratio"] = False
    recipe.set_epochs(3)
    ema = dict(type="EMAHook", momentum=0.3)  # on 2.x, it comes after the checkpoint's hook
    recipe.hooks.append(dict(ema, warm_up=1) if V2 else ema)
    metric = "evaluation = dict(jsonfile" if V2 else "val_evaluator = dict(outfile"
    recipe.own = f"{metric}_prefix={str(recipe.root / 'scored')!r})"
    run = recipe.launch().train()
    val, train = predict(str(run.file), str(run.folder / "epoch_3.pth")).splits
    assert run.score > 0.003
    assert evaluate(val).map == pytest.approx(run.score, abs=0.00051)
    scored = json.loads((recipe.root / "scored.bbox.json").read_text())
    theirs = [[one["image_id"], one["category_id"], *one["bbox"], one["score"]] for one in scored]
    assert sorted(np.column_stack(val.predictions).tolist()) == sorted(theirs)
    assert val.images.scales.tolist() == [1, 1, 1, 0.5] + [1] * 8
    right = train.predictions.boxes[train.predictions.image == 3][:, [0, 2]].sum(1)
    assert 128 < right.max() <= 256
    assert list(train.annotations.ids) == [box["id"] for box in recipe.boxes]
    assert train.annotations.crowd.tolist() == [True] + [False] * 23


@pytest.mark.parametrize("model", ["mask_rcnn", "retinanet"])
def test_other_detectors_give_boxes_with_scores(recipe, model):
    recipe.config["model"] = small_model(model)
    recipe.set_all("score_thr", 0.0)
    recipe.set_all("max_per_img", 5)
    del recipe.content["images"][2:], recipe.boxes[4:]
    for split in audit(recipe).splits:
        assert split.predictions.image.tolist() == [0] * 5 + [1] * 5
        assert (split.predictions.boxes[:, :2] + split.predictions.boxes[:, 2:] <= (128, 96)).all()


def test_each_image_is_there_once_through_wrappers_even_if_it_is_empty(recipe):
    del recipe.boxes[:2]
    second = recipe.root / "second.json"
    more = dict(id=0, file_name="val_000.jpg", width=128, height=96)
    box = dict(recipe.boxes[0], id=1, image_id=0)
    images = [recipe.content["images"][5], more]
    second.write_text(json.dumps(dict(recipe.content, images=images, annotations=[box])))
    parts = [recipe.train, dict(recipe.train, ann_file=str(second))]
    parts[0] = dict(type="ClassBalancedDataset", dataset=parts[0], oversample_thr=0.9)
    both = dict(type="RepeatDataset", times=2, dataset=dict(type="ConcatDataset", datasets=parts))
    recipe.train = dict(type="MultiImageMixDataset", dataset=both, pipeline=[dict(type="Mosaic")])
    train = audit(recipe).splits[1]
    assert list(train.images.files) == [f"train_{n:03}.jpg" for n in range(12)] + ["val_000.jpg"]
    assert set(train.predictions.image) == set(range(13))
    assert train.annotations.image[-1] == 12 and train.images.annotation_files[12] == str(second)


@pytest.mark.skipif(V2, reason="2.x has no indices")
def test_a_fold_holds_only_its_own_images(recipe):
    recipe.train["indices"], recipe.val["indices"] = [0, 1, 2], [7, 9]
    val, train = audit(recipe).splits
    assert (list(train.images.ids), list(val.images.ids)) == ([0, 1, 2], [7, 9])
    assert val.annotations.image.tolist() == [0, 0, 1, 1]


def test_labels_mean_what_they_meant_in_training(recipe):
    weights = recipe.checkpoint()
    before = audit(recipe, weights)
    recipe.set_classes(CLASSES[::-1])  # which COCO's loader ignores
    recipe.val_content = dict(recipe.content, categories=recipe.content["categories"][::-1])
    after = audit(recipe, weights)
    assert_same(before, after)
    assert list(after.splits[0].categories) == list(CLASSES)
    np.testing.assert_array_equal(*(split.annotations.category for split in after.splits))
    assert "the run logged a wrong mAP" in after.notes[0] and not before.notes


def test_labels_of_spare_outputs_are_left_out_and_counted(recipe):
    recipe.set_all("num_classes", 5)
    found = audit(recipe)
    assert found.splits[0].predictions.category.max() <= 2
    assert "val predictions with a label beyond the dataset's 3" in found.notes[0]


def test_voc_has_its_offset_its_flags_and_its_class_list(recipe):
    xml = recipe.root / "Annotations/train_000.xml"
    xml.write_text(xml.read_text().replace("</name>", "</name><difficult>1</difficult>", 1))
    recipe.use_voc()
    recipe.set_classes(CLASSES[::-1])
    weights = recipe.checkpoint()
    found = audit(recipe, weights)
    val, train = found.splits
    assert (len(val.images), tuple(val.categories)) == (4, CLASSES[::-1])
    assert "the run's own metric is VOC" in found.notes[-1] and "mAP50" in found.notes[-1]
    assert train.annotations.boxes.tolist() == [box["bbox"] for box in recipe.boxes]
    assert train.annotations.category.tolist() == [2 - b["category_id"] for b in recipe.boxes]
    assert list(train.annotations.ids[:3]) == [1, 2, 1]
    assert np.flatnonzero(train.annotations.difficult).tolist() == [0]
    assert train.images.annotation_files[0] == str(xml)
    torch.save(dict(torch.load(weights), meta=dict(CLASSES=CLASSES)), weights)
    with pytest.raises(GuardError, match="classes in another order"):
        audit(recipe, weights)


OWN_DATASET = """
from mmdet.datasets import CocoDataset
from mmdet.{} import DATASETS

@DATASETS.register_module(force=True)
class OwnDataset(CocoDataset):
    def __init__(self, **settings):
        super().__init__(**settings)
""".format("datasets" if V2 else "registry")


def test_a_users_dataset_gives_its_labels_and_its_code_counts(recipe, work, monkeypatch):
    weights, module = recipe.checkpoint(), recipe.root / "own_audit_dataset.py"
    del recipe.boxes[:2]
    recipe.boxes[1]["iscrowd"] = 1
    stock = audit(recipe, weights)
    module.write_text(OWN_DATASET)
    monkeypatch.setitem(sys.modules, module.stem, None)
    del sys.modules[module.stem]
    recipe.config["custom_imports"] = dict(imports=[module.stem])
    recipe.train["type"] = recipe.val["type"] = "OwnDataset"
    recipe.set_classes(CLASSES[::-1])
    own = audit(recipe, weights)
    assert_same(stock, own)
    labels, expected = own.splits[1].annotations, stock.splits[1].annotations
    assert list(own.splits[1].categories) == list(CLASSES) and labels.crowd.any()
    for column in ("boxes", "category", "image"):
        ours, theirs = getattr(labels, column), getattr(expected, column)
        np.testing.assert_array_equal(ours[~labels.crowd], theirs[~expected.crowd])
    recipe.boxes[0]["bbox"][0] = 7
    assert audit(recipe, weights).splits[1].annotations.boxes[0, 0] == 7 and work.models == 2
    module.write_text(f"{OWN_DATASET}\n")
    audit(recipe, weights)
    assert work.models == 3


def test_progress_reaches_a_log_and_nothing_is_printed(recipe, capsys):
    weights = recipe.checkpoint()
    capsys.readouterr()
    with progress_line(logs=True) as progress:
        audit(recipe, weights, progress=progress)
    output = capsys.readouterr()
    assert not output.out and "Predicting on the train images: 12 of 12\n" in output.err


def test_without_a_val_set_it_takes_the_test_pipeline(recipe):
    weights = recipe.checkpoint()
    recipe.own = "data = dict(val=None)" if V2 else "val_dataloader = val_evaluator = None"
    (train,) = audit(recipe, weights).splits
    assert (train.name, len(train.images)) == ("train", 12)


def test_broken_images_are_listed_and_left_out_until_they_are_repaired(recipe, work):
    weights, saved = recipe.checkpoint(), recipe.image(4).read_bytes()
    recipe.image(1).unlink()
    recipe.image(4).write_bytes(b"not a picture")
    workers = "data.workers_per_gpu=1" if V2 else "val_dataloader.num_workers=1"
    for _ in range(2):
        found = audit(recipe, weights, cfg_options=[workers])
        train = found.splits[1]
        assert [train.images.ids[n] for n in train.annotations.image[:5]] == [0, 0, 2, 2, 3]
        assert "train_001.jpg (it is missing)" in found.notes[1]
        assert "train_004.jpg (it is not an image)" in found.notes[1]
    assert (work.models, work.images) == (1, 20)
    recipe.image(4).write_bytes(saved)
    assert len(audit(recipe, weights).splits[1].images) == 11
    shutil.rmtree(recipe.images)
    with pytest.raises(GuardError, match=r"none of the images of .*val\.json exists"):
        audit(recipe, weights)


def deeper(weights):
    weights["backbone.layer1.2.conv1.weight"] = weights["backbone.layer1.1.conv1.weight"]


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda w: w["backbone.conv1.weight"].fill_(np.nan), "NaN or infinity in backbone.conv1"),
        (lambda w: w.pop("backbone.bn1.bias"), "lacks 1 of .* first backbone.bn1.bias"),
        (lambda w: w.update({"bbox_head.cls_convs.0.0.bias": torch.ones(9)}), "num_classes"),
        (deeper, "more layers than the model"),
        (lambda w: w.clear(), "holds no weights"),
    ],
)
def test_weights_that_do_not_fit_are_refused(recipe, edit, words):
    with pytest.raises(GuardError, match=words):
        audit(recipe, recipe.checkpoint(edit))


def test_kept_predictions_serve_until_what_they_depend_on_changes(recipe, work):
    weights, config = recipe.checkpoint(), recipe.save()

    def images_predicted(*options):
        work.images = 0
        work.found = predict(str(config), str(weights), cfg_options=options)
        return work.images

    assert images_predicted() == 24
    first = work.found
    recipe.boxes[0]["bbox"][0] = 7
    recipe.save()
    assert images_predicted() == 0 and work.models == 1
    assert_same(first, work.found)
    assert work.found.splits[1].annotations.boxes[0, 0] == 7
    times = os.stat(recipe.image(0))
    shutil.copy(recipe.image(5), recipe.image(0))
    os.utime(recipe.image(0), ns=(times.st_atime_ns, times.st_mtime_ns))
    assert images_predicted() == 4  # its batch, in both splits
    recipe.content["images"].append(dict(id=99, file_name="val_000.jpg", width=128, height=96))
    recipe.save()
    assert images_predicted() == 2
    recipe.checkpoint()
    assert images_predicted() == 26
    config.write_text(f"{config.read_text()}\nmodel = dict(test_cfg=dict(max_per_img=3))\n")
    assert images_predicted() == 26 and len(work.found.splits[0].predictions.scores) == 39
    key = "data.val.pipeline.1.img_scale" if V2 else "val_dataloader.dataset.pipeline.1.scale"
    assert images_predicted(f"{key}=(64,48)") == 26
    assert set(work.found.splits[1].images.scales) == {0.5}


def test_a_config_that_reads_the_environment_is_read_each_time(recipe, monkeypatch):
    weights = recipe.checkpoint()
    recipe.own = "import os\nmodel = dict(test_cfg=dict(max_per_img=int(os.environ['N'])))\ndel os"
    config = recipe.save()
    for number in (1, 2):
        monkeypatch.setenv("N", str(number))
        val = predict(str(config), str(weights)).splits[0]
        assert len(val.predictions.scores) == 12 * number


def test_an_interrupted_damaged_or_unwritable_file_does_no_harm(recipe, work):
    def interrupt(title, done, total):
        if done == 6:
            raise KeyboardInterrupt

    weights = recipe.checkpoint()
    with pytest.raises(KeyboardInterrupt):
        audit(recipe, weights, progress=interrupt)
    whole = audit(recipe, weights)
    assert work.images == 24
    (file,) = (recipe.root / FOLDER).iterdir()
    file.write_bytes(file.read_bytes()[:-300])
    assert_same(whole, audit(recipe, weights))
    shutil.rmtree(file.parent)
    (recipe.root / FOLDER).touch()  # which stops root too
    found = audit(recipe, weights)
    assert_same(whole, found)
    assert "could not be kept" in found.notes[0] and work.images == 72


@pytest.mark.oldest
def test_relative_paths_are_found(recipe, monkeypatch):
    weights = recipe.checkpoint()
    recipe.use(coco_set("coco.json", "JPEGImages"), voc_set(".", "val"))
    config = recipe.root / "work_dirs/run/config.py"
    config.parent.mkdir(parents=True)
    config.write_text("".join(f"{key} = {value!r}\n" for key, value in recipe.settings().items()))
    monkeypatch.chdir(recipe.root.parent)
    shutil.copy(weights, config.parent)
    found = predict(str(config.parent))
    assert all(os.path.isfile(path) for split in found.splits for path in split.images.paths)
    assert os.getcwd() == str(recipe.root.parent)
    with pytest.raises(GuardError, match=r"nowhere\.json is missing"):
        predict(str(config), str(weights), cfg_options=[f"{TRAIN_SET}.ann_file=nowhere.json"])
