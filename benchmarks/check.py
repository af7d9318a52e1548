"""What the annotation checks cost, on generated files of COCO's size and of a tenth of it.

The file has train2017's layout and counts, with a polygon for each box and a few faulty boxes. Each
figure is from a fresh process, after its imports: CPU time, and the growth of the peak resident
memory. Of several rounds the least counts. The peer of the checks is ``pycocotools.COCO(file)``.
The peer of the hook's part is building the dataset that it looks at. The repair of ``--fix`` is
timed on that file, and on one with every box as corners. It opens no image here.
"""

from __future__ import annotations

import argparse
import json
import logging
import random
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace

IMAGES, BOXES, VOC_IMAGES = 118_000, 860_000, 11_500
CLASSES = tuple(f"class {number}" for number in range(80))


def write_coco(path: Path, share: float, points: int, corners: bool = False) -> None:
    chance, images, boxes = random.Random(0), int(IMAGES * share), int(BOXES * share)

    def image(number: int) -> dict:
        name = f"{number:012}.jpg"
        urls = dict(
            coco_url=f"http://example.com/train2017/{name}", flickr_url=f"http://example.com/{name}"
        )
        return dict(license=3, file_name=name, height=480, width=640, id=number, **urls)

    def box(number: int) -> dict:
        x, y = chance.uniform(0, 500), chance.uniform(0, 380)
        w, h = chance.uniform(2, 140) * (number % 5000 > 0), chance.uniform(2, 100)
        polygon = [x, y, x + w, y + h] + [
            low + chance.random() * side for low, side in [(x, w), (y, h)] * (points - 2)
        ]
        polygon = [round(value, 2) for value in polygon]
        entry = dict(segmentation=[polygon] if points else [], area=w * h, iscrowd=0, id=number + 1)
        entry.update(image_id=chance.randrange(images), category_id=chance.randrange(80) + 1)
        numbers = (x, y, x + w, y + h) if corners else (x, y, w, h)
        return dict(entry, bbox=[round(value, 2) for value in numbers])

    categories = [dict(id=number, name=name) for number, name in enumerate(CLASSES, 1)]
    with open(path, "w") as file:
        file.write(f'{{"categories": {json.dumps(categories)}')
        for name, make, count in (("images", image, images), ("annotations", box, boxes)):
            file.write(f', "{name}": [')
            file.writelines("," * (n > 0) + json.dumps(make(n)) for n in range(count))
            file.write("]")
        file.write("}")


def write_voc(root: Path) -> None:
    """As many images as VOC 2012 has, with its fields and its 2.4 objects each."""
    chance = random.Random(0)
    for folder in ("Annotations", "ImageSets/Main"):
        (root / folder).mkdir(parents=True)
    for number in range(VOC_IMAGES):
        objects = "".join(
            f"<object><name>{chance.choice(CLASSES)}</name><pose>Left</pose><truncated>0</truncated>"
            f"<difficult>0</difficult><bndbox><xmin>{chance.randint(1, 99)}</xmin><ymin>9</ymin>"
            "<xmax>200</xmax><ymax>200</ymax></bndbox></object>\n"
            for _ in range(chance.choice((1, 1, 2, 3, 5)))
        )
        size = "<size><width>500</width><height>375</height><depth>3</depth></size>"
        head = (
            f"<folder>VOC</folder><filename>{number}.jpg</filename>{size}<segmented>0</segmented>"
        )
        (root / f"Annotations/{number}.xml").write_text(f"<annotation>{head}{objects}</annotation>")
    (root / "ImageSets/Main/train.txt").write_text("\n".join(map(str, range(VOC_IMAGES))))


def measure(work) -> tuple[object, list[float]]:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    start = time.process_time()
    result = work()
    seconds = time.process_time() - start
    return result, [seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak) / 1024]


def job_pycocotools(path: str, masks: bool) -> list[float]:
    from pycocotools.coco import COCO

    return measure(lambda: COCO(path))[1]


def job_check(path: str, masks: bool) -> list[float]:
    from mmguard.data.source import Filters, Form, Loading, Source
    from tests.support.annotations import survey

    settings = dict(filters=Filters(True, 32), loading=Loading(masks=masks))
    source = Source("train", "", "", Form.COCO, path, CLASSES, **settings)
    (_, result), figures = measure(lambda: survey(source))
    assert [item.code.value for item in result.findings] == ["box-degenerate"]
    return figures


def job_fix(path: str, masks: bool) -> list[float]:
    """Return the seconds, the memory and the number of changes."""
    from mmguard.check.repair.folder import FixFolder
    from mmguard.data.source import Form, Loading, Source

    def work() -> int:
        with tempfile.TemporaryDirectory() as name, FixFolder(name, lambda table: {}) as folder:
            folder.repair([source], CLASSES)
            folder.write_changes([])
            return len(folder.repairs[0].changes)

    source = Source("train", "", "", Form.COCO, path, CLASSES, loading=Loading(masks=masks))
    changes, figures = measure(work)
    return [*figures, changes]


def job_hook(path: str, masks: bool) -> list[float]:
    """Return the seconds of the dataset's loading, and of the hook's part."""
    import torch

    from mmguard.check.live.project import LiveProject
    from mmguard.check.runner import Needs, all_checks, run_checks
    from tests.support.projects import SETUP, V2, coco_set, voc_set

    settings = (
        coco_set(path, "", CLASSES) if path.endswith("json") else voc_set(path, "train", CLASSES)
    )
    settings.update(pipeline=[dict(type="LoadAnnotations", with_mask=masks)])
    settings.update({} if V2 else dict(filter_cfg=dict(filter_empty_gt=True, min_size=32)))
    if not V2:
        SETUP.activate(dict(default_scope="mmdet"))
    dataset, (loading, _) = measure(lambda: SETUP.build_dataset(settings, "train"))
    runner = SimpleNamespace(world_size=1, cfg={}, meta=None, hooks=[], _val_loop=None)
    project = LiveProject(
        runner, SimpleNamespace(model=torch.nn.Module()), dict(train=dataset), None
    )
    _, (checking, _) = measure(lambda: list(run_checks(project, all_checks(Needs.ANNOTATIONS))))
    return [loading, checking]


def least(job: str, path: Path, masks: bool, rounds: int) -> list[float]:
    command = [sys.executable, "-m", "benchmarks.check", "--job", job, str(path), "1" * masks]
    runs = [json.loads(subprocess.check_output(command)) for _ in range(rounds)]
    return [min(figures) for figures in zip(*runs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["checks", "hook"], help="checks, hook, fix")
    parser.add_argument("--shares", nargs="+", type=float, default=[0.1, 1], help="of COCO's size")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--job", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        logging.disable()
        with redirect_stdout(None):
            figures = globals()[f"job_{options.job[0]}"](options.job[1], bool(options.job[2]))
        print(json.dumps(figures))
        return

    def hook(title: str, path: Path, masks: bool) -> None:
        loading, checking = least("hook", path, masks, options.rounds)
        print(
            f"{title}: the hook {checking:.2f} s, {checking / loading:.2f} of the loading",
            flush=True,
        )

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "coco.json")
        for share in options.shares:
            for points in (24, 0):
                write_coco(path, share, points)
                size = f"{path.stat().st_size / 1e6:.0f} MB"
                title = f"{share:g} of COCO, {'polygons' if points else 'boxes only'}, {size}"
                if "checks" in options.parts:
                    peer = least("pycocotools", path, points > 0, options.rounds)
                    own = least("check", path, points > 0, options.rounds)
                    print(
                        f"{title}: the checks {own[0]:.2f} s and {own[1]:.0f} MiB, "
                        f"{own[0] / peer[0]:.2f} and {own[1] / peer[1]:.2f} of pycocotools",
                        flush=True,
                    )
                if "hook" in options.parts:
                    hook(title, path, points > 0)
                for corners in (False, True) if "fix" in options.parts else ():
                    write_coco(path, share, points, corners)
                    peer = least("pycocotools", path, points > 0, options.rounds)
                    own = least("fix", path, points > 0, options.rounds)
                    print(
                        f"{title}: {own[2]:,} changes in {own[0]:.1f} s and {own[1]:.0f} MiB, "
                        f"{own[0] / peer[0]:.1f} and {own[1] / peer[1]:.2f} of pycocotools",
                        flush=True,
                    )
        if "hook" in options.parts:
            write_voc(Path(folder))
            hook(f"{VOC_IMAGES:,} VOC files", Path(folder), False)


if __name__ == "__main__":
    main()
