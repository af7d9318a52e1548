"""Which config and checkpoint a work folder gives. Nothing here needs MMDetection."""

import shutil

import pytest

from mmguard.audit.split import Trend
from mmguard.audit.work_dir import choose_files
from mmguard.findings import GuardError
from tests.explain.logs import header, losses, said
from tests.explain.test_work_dir import FIRST, NAN, SECOND, save

pytestmark = pytest.mark.core


def train(folder, name, scores, style=3, model="RetinaNet"):
    """Leave what a run leaves: its log, its config, and a checkpoint for each epoch."""
    text = header(style, model)
    config = text.partition("Config:\n")[2].partition("\n2021-")[0]
    text += said(f"Checkpoints will be saved to {folder.name}.", style)
    log = folder / (f"{name}/{name}.log" if style == 3 else f"{name}.log")
    log.parent.mkdir(parents=True, exist_ok=True)
    for epoch, score in enumerate(scores, 1):
        text += losses([1] * 20, style, start=1000 * (epoch - 1))
        text += said(f"Saving checkpoint at {epoch} epochs", style)
        if score is not None:
            text += said(f"Epoch(val) [{epoch}][50/50]  coco/bbox_mAP: {score:.4f}", style)
        save(folder / f"epoch_{epoch}.pth")
    log.write_text(text)
    (folder / "net.py").write_text(config)
    if style == 3:
        (log.parent / "vis_data").mkdir()
        (log.parent / "vis_data/config.py").write_text(config)


def chosen(folder):
    config, checkpoint, notes, _ = choose_files(folder, None)
    return config.name, checkpoint.name, " ".join(notes)


@pytest.mark.parametrize("style", [2, 3])
def test_the_best_usable_checkpoint_is_chosen_also_in_a_moved_folder(tmp_path, style):
    train(tmp_path / "old", FIRST, [0.1, 0.4, 0.3, 0.2], style)
    folder = tmp_path / "new place"
    shutil.move(tmp_path / "old", folder)
    why = "epoch_2.pth was audited because it is the usable one with the best mAP in the log"
    assert chosen(folder) == ("net.py", "epoch_2.pth", f"{why} (0.400).")
    save(folder / "best_coco_segm_mAP_epoch_3.pth")
    best = save(folder / "best_coco_bbox_mAP_epoch_2.pth")
    assert chosen(folder)[1] == best.name and "save_best" in chosen(folder)[2]
    for file in folder.glob("best*"):
        file.write_bytes(file.read_bytes()[:200])
    save(folder / "epoch_2.pth", NAN)
    _, name, notes = chosen(folder)
    assert name == "epoch_3.pth" and f"{best.name} was passed over: it is cut off" in notes
    assert "epoch_2.pth was passed over: it has NaN" in notes


def test_epochs_that_are_too_short_for_a_loss_line(tmp_path):
    train(tmp_path, FIRST, [0.1, 0.4, 0.3], style=2)
    log = tmp_path / f"{FIRST}.log"
    log.write_text("\n".join(line for line in log.read_text().split("\n") if "loss" not in line))
    for epoch in (1, 2, 3):
        save(tmp_path / f"epoch_{epoch}.pth", more=dict(iter=4 * epoch))
    assert chosen(tmp_path)[1] == "epoch_2.pth"


def test_without_scores_or_without_logs_it_is_the_last(tmp_path):
    train(tmp_path, FIRST, [None] * 10)
    assert chosen(tmp_path)[1] == "epoch_10.pth"
    shutil.rmtree(tmp_path / FIRST)
    assert chosen(tmp_path)[:2] == ("net.py", "epoch_10.pth")
    shutil.copy(tmp_path / "net.py", tmp_path / "other.py")
    with pytest.raises(GuardError, match="several configs"):
        chosen(tmp_path)


@pytest.mark.parametrize("style", [2, 3])
def test_what_an_earlier_run_left_is_not_taken_for_the_latest_runs(tmp_path, style):
    train(tmp_path, FIRST, [0.1, 0.2, 0.9], style)
    save(tmp_path / "best_coco_bbox_mAP_epoch_3.pth")
    train(tmp_path, SECOND, [0.3, 0.2], style, model="FCOS")
    config, name, notes = chosen(tmp_path)
    assert (config, name) == ("net.py", "epoch_1.pth") and SECOND in notes


@pytest.mark.parametrize("style", [2, 3])
def test_after_a_start_that_saved_nothing_the_earlier_run_is_audited(tmp_path, style):
    train(tmp_path, FIRST, [0.1, 0.2], style)
    train(tmp_path, SECOND, [], style, model="FCOS")
    config, name, notes = chosen(tmp_path)
    assert name == "epoch_2.pth" and FIRST in notes
    assert config == "config.py" if style == 3 else "net.py differs from the config" in notes


@pytest.mark.parametrize(
    ("scores", "trend"),
    [
        ([0.1, 0.2, 0.3, 0.4], Trend.RISING),
        ([0.3, 0.42, 0.425, 0.42, 0.423, 0.422], Trend.FLAT),
        ([0.2], Trend.UNKNOWN),
    ],
)
def test_the_log_tells_whether_the_map_still_rose(tmp_path, scores, trend):
    train(tmp_path, FIRST, scores)
    assert choose_files(tmp_path, None).trend is trend
    assert ("the only checkpoint" in chosen(tmp_path)[2]) == (len(scores) == 1)


@pytest.mark.parametrize("name", ["inference/coco_instances_results.json", "predictions.json"])
def test_another_frameworks_folder_gets_the_command_for_its_results(tmp_path, name):
    (tmp_path / "inference").mkdir()
    (tmp_path / name).touch()
    with pytest.raises(GuardError, match=f"--predictions .*{name}"):
        choose_files(tmp_path, None)


def test_what_cannot_be_audited_is_named(tmp_path):
    train(tmp_path / "run", FIRST, [0.1])
    config, weights = tmp_path / "run/net.py", tmp_path / "run/epoch_1.pth"
    assert choose_files(tmp_path / "run", weights)[:2] == (config, weights)
    save(weights, NAN)
    for path, checkpoint, words in [
        (tmp_path, None, "These folders have checkpoints: .*run"),
        (tmp_path / "run", None, "no usable checkpoint.*\n.*it has NaN"),
        (config, None, "mmguard audit CONFIG CHECKPOINT"),
        (weights, config, "mmguard audit CONFIG CHECKPOINT"),
        (config, tmp_path / "gone.pth", "gone.pth does not exist"),
    ]:
        with pytest.raises(GuardError, match=words):
            choose_files(path, checkpoint)
