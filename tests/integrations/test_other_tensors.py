"""NaN in a detector's further fields, on either generation of MMDetection."""

from types import SimpleNamespace

import pytest
import torch

from tests.support.common import GUARD, V2, At
from tests.support.records import differences, harm

pytestmark = pytest.mark.mmdet2


def with_keypoints(weigh):
    """Give the second batch keypoints with a NaN. The model's loss has a term from ``weigh``."""

    def plant(runner, batch):
        points = [torch.ones(2, 3), torch.tensor([[1, 1, float("nan")]] * 2)]
        model = getattr(runner.model, "module", runner.model)
        if V2:
            from mmcv.parallel import DataContainer

            batch["gt_keypoints"] = DataContainer([points])
        else:
            for sample, own in zip(batch["data_samples"], points):
                sample.gt_instances.keypoints = own
        name = "forward_train" if V2 else "loss"
        stock = getattr(model, name)

        def loss(*args, **kwargs):
            given = (
                kwargs.pop("gt_keypoints") if V2 else [s.gt_instances.keypoints for s in args[1]]
            )
            weight = model.backbone.conv1.weight
            return {
                **stock(*args, **kwargs),
                "loss_points": weigh(torch.cat(given)) * weight.mean(),
            }

        setattr(model, name, loss)
        return SimpleNamespace(remove=lambda: delattr(model, name))

    return At(2, plant)


def test_nan_that_reaches_the_loss_is_named(run):
    assert harm(run([with_keypoints(torch.mean)], images=range(4)))
    guarded = run([with_keypoints(torch.mean), GUARD], images=range(4)).train()
    assert guarded.codes == ["target-nonfinite"] and guarded.poisoned == []
    assert "train_003.jpg" in guarded.logged()[0] and "keypoints has NaN" in guarded.logged()[0]


def test_nan_that_the_model_leaves_out(run):
    guarded = run([with_keypoints(torch.nansum), GUARD], images=range(4)).train()
    unguarded = run([with_keypoints(torch.nansum)], images=range(4)).train()
    assert guarded.logged() == [] and differences(guarded, unguarded) == []
