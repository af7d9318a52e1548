"""How many unusable boxes stock training pipelines make out of valid annotations."""

from __future__ import annotations

import argparse
from collections import Counter
from pathlib import Path

import numpy as np
from mmdet.registry import DATASETS
from mmengine.dataset import pseudo_collate
from mmengine.registry import init_default_scope

from mmguard.demo.voc import read_voc_folder
from mmguard.integrations.mmengine.batches import read_batch
from mmguard.targets.batch_check import check_instances
from mmguard.targets.labels import LabelSpace
from tests.support.detectors import stock
from tests.support.runs import LOAD, PACK, voc

VALID = dict(type="FilterAnnotations", min_gt_bbox_wh=(0, 0), keep_empty=False)
CONFIGS = {
    "YOLOX (Mosaic, RandomAffine, MixUp)": "yolox",
    "RTMDet (CachedMosaic, RandomCrop)": "rtmdet",
    "SSD (Expand, MinIoURandomCrop)": "ssd",
    "DETR (RandomCrop)": "detr",
    "CenterNet (RandomCenterCropPad)": "centernet/centernet_r18-dcnv2_8xb16-crop512-140e_coco.py",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a VOC-format folder with a train.txt")
    parser.add_argument("--samples", type=int, default=1000)
    options = parser.parse_args()
    init_default_scope("mmdet")
    metainfo = dict(classes=read_voc_folder(options.data).classes)
    pipelines = {name: stock(config)["train_pipeline"] for name, config in CONFIGS.items()}
    pipelines.update({name: [dict(type=name), PACK] for name in ("AutoAugment", "RandAugment")})
    for name, pipeline in pipelines.items():
        steps = [step for step in pipeline if not step["type"].startswith("Load")]
        if name.startswith("YOLOX"):
            inner = voc(options.data, [*LOAD, VALID], metainfo=metainfo)
            config = dict(type="MultiImageMixDataset", dataset=inner, pipeline=steps)
        else:
            config = voc(options.data, [*LOAD, VALID, *steps], metainfo=metainfo)
        dataset, boxes, faults = DATASETS.build(config), 0, Counter()
        np.random.seed(0)
        for number in range(options.samples):
            (sample,) = read_batch(pseudo_collate([dataset[number % len(dataset)]]))
            for instances in sample.instances:
                boxes += len(instances)
                faults.update(f.code.value for f in check_instances(instances, LabelSpace()))
        print(f"{name:38}{boxes:7,} boxes, unusable: {dict(faults) or 0}", flush=True)


if __name__ == "__main__":
    main()
