"""Each module trains a ``Project`` on one framework, stock or guarded with the default options.

Its ``build(project, guarded)`` returns the model, the optimizer, the logger, and a function that
trains.
"""

from tests.support.common import D2, V2

if D2:
    INSTALLED = ["detectron2"]  # its torch is that of the main stack, where TrainGuard is compared
elif V2:
    INSTALLED = ["mmdet2", "trainguard"]
else:
    INSTALLED = ["mmdet3", "trainguard"]
