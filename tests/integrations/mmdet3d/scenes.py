"""Generated indoor scenes in S3DIS's format, and the shipped FCAF3D config shrunk to them."""

import pickle

import numpy as np
from mmengine.config import Config

from tests.conftest import ROOT
from tests.support.detectors import nodes
from tests.support.runs import Run

SCENES = 4


def make_scenes(root):
    """Write rooms of 2,000 points: a floor, and two blocks that stand on it."""
    chance, records = np.random.default_rng(0), []
    (root / "points").mkdir(parents=True)
    for number in range(SCENES):
        clouds, instances = [chance.random((600, 6)) * [4, 4, 0.02, 60, 60, 60]], []
        for label in (0, 1):
            size = chance.uniform(0.8, 1.3, 3)
            centre = np.array([1 + 2 * label, chance.uniform(1, 3), size[2] / 2])
            places = centre + (chance.random((700, 3)) - 0.5) * size
            clouds.append(np.hstack([places, np.full((700, 3), 120 + 100 * label)]))
            instances.append(dict(bbox_3d=[*centre, *size], bbox_label_3d=label))
        np.vstack(clouds).astype(np.float32).tofile(cloud(root, number))
        record = dict(lidar_points=dict(lidar_path=f"room{number}.bin", num_pts_feats=6))
        masks = dict(pts_instance_mask_path="", pts_semantic_mask_path="")
        records.append(dict(record, instances=instances, **masks))
    (root / "scenes.pkl").write_bytes(pickle.dumps(dict(metainfo={}, data_list=records)))


def cloud(root, number):
    return str(root / f"points/room{number}.bin")


def edit_instances(root, number, edit):
    content = pickle.loads((root / "scenes.pkl").read_bytes())
    edit(content["data_list"][number]["instances"])
    (root / "scenes.pkl").write_bytes(pickle.dumps(content))


def fcaf3d(folder, root, guarded=True, hooks=(), epochs=1, model=None, **dataset_settings):
    config = Config.fromfile(ROOT / "configs/fcaf3d_safe.py").to_dict()
    config["model"]["backbone"]["depth"] = 18
    config["model"]["bbox_head"].update(voxel_size=0.05, out_channels=32, **model or {})
    dataset = config["train_dataloader"]["dataset"]["dataset"]["datasets"][0]
    dataset.update(data_root=str(root), ann_file="scenes.pkl", **dataset_settings)
    for node in nodes(dataset):
        if "num_points" in node:
            node["num_points"] = 2000
    hooks = [*hooks, *(config["custom_hooks"] if guarded else [])]
    wrapper = dict(clip_grad=config["optim_wrapper"]["clip_grad"])
    optimizer = config["optim_wrapper"]["optimizer"]
    settings = dict(epochs=epochs, optimizer=optimizer, wrapper=wrapper, default_scope="mmdet3d")
    return Run(folder, dataset, hooks, config["model"], cfg=dict(model=config["model"]), **settings)
