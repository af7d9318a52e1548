import os

os.environ.setdefault("OMP_NUM_THREADS", "1")
# A killed worker leaves LLVM OpenMP's mark for its pid, and a later fork with that pid would abort.
os.environ.setdefault("KMP_DUPLICATE_LIB_OK", "TRUE")
os.environ.setdefault(
    "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1"
)  # MMEngine 0.10 cannot resume otherwise

import gc
import json
import shutil
import subprocess
import sys
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from multiprocessing.pool import ThreadPool
from pathlib import Path
from types import SimpleNamespace
from unittest import mock
from xml.etree import ElementTree

import pytest

from mmguard.demo.drawn import CLASSES, SIZE, draw_dataset
from tests.support import stacks
from tests.support.installs import PIP_OFFLINE, Environment
from tests.support.releases import OLDEST, STUB_PATH

# Importing the frameworks otherwise spends much of its time on garbage collection.
gc.set_threshold(100_000)

if OLDEST:
    import_module("tests.support.stubs.sitecustomize")
    os.environ.update(STUB_PATH)

if find_spec("mmcv") and import_module("mmcv").__version__ == "2.2.0":
    import_module("mmcv").__version__ = "2.1.0"  # mmdet 3.3.0 refuses it, though they work together

if find_spec("mmengine"):  # it collects garbage for each dataset: a third of a short run
    import_module("mmengine.dataset.base_dataset").gc = SimpleNamespace(collect=lambda: 0)

if find_spec("hypothesis"):  # tests/gpu runs without it
    import hypothesis

    hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    hypothesis.settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent
if not (find_spec("mmcv") and find_spec("mmcv.runner")):
    collect_ignore = ["integrations/mmcv1"]


def pytest_ignore_collect(collection_path, config):
    stack = stacks.stack_of(config.option.markexpr)
    is_test = collection_path.is_dir() or collection_path.match("test_*.py")
    if stack and is_test and not stacks.may_have_tests_for(stack, collection_path):
        return True
    return None


def pytest_collectstart(collector):
    if isinstance(collector, pytest.Module):
        for mark in stacks.marks_of_folders(collector.path):
            collector.add_marker(mark)


@pytest.fixture(autouse=True)
def quick_garbage_collection():
    """Have each collection look only at what this test has made."""
    gc.freeze()
    yield
    gc.collect()


@pytest.fixture(autouse=True)
def map_without_forks():
    """VOC's mAP forks four times, which is slow in a large process. Ranks and scripts still do."""
    with ExitStack() as stack:
        for name in ("mmdet.evaluation.functional.mean_ap", "mmdet.core.evaluation.mean_ap"):
            if name in sys.modules:
                stack.enter_context(mock.patch.object(sys.modules[name], "Pool", ThreadPool))
        yield


@pytest.fixture(scope="session")
def clean(tmp_path_factory):
    """Twelve drawn images with two boxes each, in VOC format. Do not change them."""
    root = tmp_path_factory.mktemp("clean")
    draw_dataset(root, train=12, val=4)
    return root


@pytest.fixture
def data(clean, tmp_path):
    """A copy of those to plant faults in."""
    return Path(shutil.copytree(clean, tmp_path / "data"))


@pytest.fixture(scope="session")
def coco(clean):
    """The same images as a COCO dataset, with the boxes as polygons."""
    images, annotations = [], []
    for number, path in enumerate(sorted(clean.glob("Annotations/train_*.xml"))):
        images.append(dict(id=number, file_name=f"{path.stem}.jpg", width=SIZE[0], height=SIZE[1]))
        for item in ElementTree.parse(path).findall("object"):
            x, y, r, b = (int(corner.text) - 1 for corner in item.find("bndbox"))
            annotation = dict(id=len(annotations) + 1, image_id=number, area=(r - x) * (b - y))
            annotation.update(
                iscrowd=0, bbox=[x, y, r - x, b - y], segmentation=[[x, y, r, y, r, b, x, b]]
            )
            annotations.append({**annotation, "category_id": CLASSES.index(item.findtext("name"))})
    categories = [dict(id=number, name=name) for number, name in enumerate(CLASSES)]
    path = clean / "coco.json"
    path.write_text(json.dumps(dict(images=images, annotations=annotations, categories=categories)))
    return dict(
        type="CocoDataset",
        metainfo=dict(classes=CLASSES),
        ann_file=str(path),
        data_prefix=dict(img=str(clean / "JPEGImages")),
    )


@pytest.fixture
def run(tmp_path, clean):
    """Make runs on the installed generation of MMDetection, each in a work folder of its own."""
    from tests.support.common import GUARD
    from tests.support.generations import make_run

    made = []

    def make(hooks=(GUARD,), root=clean, folder=None, **settings):
        made.append(make_run(folder or tmp_path / f"run{len(made)}", root, hooks, **settings))
        return made[-1]

    return make


@pytest.fixture
def engine_run(tmp_path):
    """The same with all of MMEngine's settings at hand, and so not on MMDetection 2.x."""
    from tests.support.runs import Run

    made = []

    def make(*args, folder=None, **kwargs):
        made.append(Run(folder or tmp_path / f"run{len(made)}", *args, **kwargs))
        return made[-1]

    return make


@pytest.fixture(scope="session")
def bccd():
    root = Path(os.environ.get("MMGUARD_BCCD") or ROOT.parent / "shared/data/bccd")
    if not root.is_dir():
        pytest.skip("needs the BCCD dataset: set MMGUARD_BCCD to its VOC folder")
    return root


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A git repository with the files that a build needs."""
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "mmguard", folder / "mmguard", ignore=shutil.ignore_patterns("*.pyc"))
    for path in ROOT.iterdir():
        if path.is_file() and path.name != ".git":
            shutil.copy(path, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Build"]):
        subprocess.run([*git, *command], check=True)
    return folder


@pytest.fixture(scope="session")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip = [sys.executable, "-m", "pip", "wheel", "--no-deps", *PIP_OFFLINE, "-w", folder, source]
    subprocess.run(pip, check=True, capture_output=True)
    (path,) = folder.glob("*.whl")
    return path


@pytest.fixture(scope="session")
def installed(wheel, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("venv"))
    environment.python("-m", "pip", "install", *PIP_OFFLINE, wheel)
    return environment
