"""The voxel grid of a 3D model, against the settings that must repeat its size."""

from __future__ import annotations

from typing import Any, Iterator, Mapping

from mmguard.config.rules.base import Settings, rule
from mmguard.config.tree import walk
from mmguard.findings import Code, Finding, Fix, Severity
from mmguard.report.problems import problem


@rule(Code.VOXEL_GRID)
def voxel_grid(settings: Settings) -> Iterator[Finding]:
    """`sparse_shape`, `output_shape` or `grid_size` does not equal the point cloud range divided by
    the voxel size.
    """
    nodes = list(walk(settings.model, "model"))
    for path, layer in nodes:
        extent, size = layer.get("point_cloud_range", ()), layer.get("voxel_size", ())
        if not (path.endswith("voxel_layer") and _numbers(extent, 6) and _numbers(size, 3)):
            continue
        spans = [high - low for low, high in zip(extent, extent[3:])]
        if min(*spans, *size) <= 0:
            subject = f"{path} has the range {list(extent)} and voxels of {list(size)}"
            fix = (
                "Write the range as [x_min, y_min, z_min, x_max, y_max, z_max]. Use sizes above 0."
            )
            yield problem(Severity.ERROR, Code.VOXEL_GRID, subject, fix=fix)
            continue
        x, y, z = (round(span / side) for span, side in zip(spans, size))
        grid = (
            f"The range {list(extent)} in voxels of {list(size)} makes {x} x {y} x {z} (x, y, z)."
        )
        for key_path, node in nodes:
            if key_path.endswith("middle_encoder"):
                yield from _compare(key_path, node, "sparse_shape", [z + 1, y, x], [z, y, x], grid)
                yield from _compare(key_path, node, "output_shape", [y, x], [y, x], grid)
            elif key_path.endswith("train_cfg.pts"):
                yield from _compare(key_path, node, "grid_size", [x, y, z], [x, y, 0], grid)


def _compare(
    key_path: str, node: Mapping[str, Any], key: str, usual: list[int], least: list[int], grid: str
) -> Iterator[Finding]:
    found = node.get(key)
    if not _numbers(found, len(usual)):
        return
    too_small = any(side < needed for side, needed in zip(node[key], least))
    plane = slice(2) if key == "grid_size" else slice(-2, None)
    if too_small or list(node[key][plane]) != usual[plane]:
        effect = "Voxels fall outside it, which on a GPU is an illegal memory access."
        yield problem(
            Severity.ERROR if too_small else Severity.WARNING,
            Code.VOXEL_GRID,
            f"{key_path}.{key} is {list(node[key])}, which does not fit the voxel grid",
            grid,
            effect if too_small else "The feature map then covers more than the range.",
            fix=f"Set {key}={usual}, or change the range or the voxel size.",
            fixes=[Fix(changes={f"{key_path}.{key}": usual})],
            settings=(f"{key_path}.{key}",),
        )


def _numbers(value: Any, length: int) -> bool:
    is_list = isinstance(value, (list, tuple)) and len(value) == length
    return is_list and all(isinstance(item, (int, float)) for item in value)
