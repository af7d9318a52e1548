"""What research forks do: their own tools/train.py imports their code, or builds their model."""

import uuid

import pytest
import torch
from mmdet.models import SingleStageDetector
from PIL import Image

from tests.check.helpers import ERROR, only_2x
from tests.support.common import V2
from tests.support.detectors import small_model

EXPERIMENTS = "dry_run", "real_run"
PACKAGE = """
from mmdet.models import SingleStageDetector
from {registry} import MODELS

MODELS.register_module({name!r}, module=SingleStageDetector)
"""


@pytest.mark.parametrize("line", ["from {} import *", "import os, {}"])
def test_classes_that_the_training_script_imports(recipe, monkeypatch, line):
    name, script = f"fork_{uuid.uuid4().hex}", recipe.root / "tools/train.py"
    registry = "mmdet.models.builder" if V2 else "mmdet.registry"
    (recipe.root / f"{name}.py").write_text(PACKAGE.format(registry=registry, name=name))
    (recipe.root / f"broken_{name}.py").write_text("import a_package_for_gpus")
    recipe.config["model"]["type"] = name
    monkeypatch.chdir(recipe.root)
    script.parent.mkdir()
    script.write_text(f"import broken_{name}\nraise SystemExit('the script itself has run')")
    result = recipe.check()
    assert result.found == [(ERROR, "build-error")]
    assert "No module named 'a_package_for_gpus'" in " ".join(result.report["steps"])
    script.write_text(f"{script.read_text()}\n{line.format(name)}")
    assert recipe.check().found == []


def test_a_model_that_only_the_training_script_builds(recipe):
    del recipe.config["model"]
    assert recipe.check().found == [(ERROR, "build-error")]
    recipe.own = "distiller = dict(type='DetectionDistiller')"
    result = recipe.check()
    assert result.found == [] and "the config has no model" in " ".join(result.report["steps"])


@only_2x
def test_the_name_of_the_config_as_a_variable(recipe):
    recipe.own = "run = dict(name='${cfg_name}', folder='${work_dir}')"
    assert recipe.check("--quick").found == []


def test_a_model_that_calls_cuda_is_trained(recipe, monkeypatch):
    stock, cuda = SingleStageDetector.extract_feat, torch.Tensor.cuda
    monkeypatch.setattr(SingleStageDetector, "extract_feat", lambda self, x: stock(self, x.cuda()))
    result = recipe.check()
    assert result.found == [] and "Took 2 optimizer steps" in " ".join(result.report["steps"])
    assert torch.Tensor.cuda is cuda


@only_2x
@pytest.mark.parametrize("size, found", [((128, 160), []), ((192, 128), [(ERROR, "step-error")])])
def test_a_batch_has_only_the_shapes_that_the_sampler_mixes(recipe, monkeypatch, size, found):
    stock = SingleStageDetector.forward_train

    def needs_one_size(self, img, img_metas, **truths):
        assert len({meta["ori_shape"] for meta in img_metas}) == 1
        return stock(self, img, img_metas, **truths)

    monkeypatch.setattr(SingleStageDetector, "forward_train", needs_one_size)
    Image.open(recipe.image(11)).resize(size).save(recipe.image(11))
    recipe.content["images"][11].update(width=size[0], height=size[1])
    assert recipe.check().found == found


def test_the_boxes_of_a_student_are_assigned(all_experiments, recipe):
    teacher = dict(model=small_model("gfl/gfl_r50_fpn_1x_coco.py"))
    name = "ld_r18_gflv1_r101_fpn_coco_1x" if V2 else "ld_r18-gflv1-r101_fpn_1x_coco"
    student = small_model(f"ld/{name}.py")
    recipe.config["model"] = dict(student, teacher_config=teacher, teacher_ckpt=None)
    Image.open(recipe.image(11)).resize((128, 160)).save(recipe.image(11))
    recipe.content["images"][11].update(width=128, height=160)
    result = recipe.check()
    assert result.found == [] and "matched an anchor" in " ".join(result.report["steps"])
