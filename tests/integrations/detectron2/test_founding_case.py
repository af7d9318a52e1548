"""ABCNet on Chinese text met three faults in turn. Each is prevented, or named."""

import re

import pytest
import torch

import mmguard
from mmguard import GuardError
from mmguard.cli import main
from tests.integrations.detectron2.recogniser import TextTrainer, text_config, text_records
from tests.support import faults
from tests.support.common import image
from tests.support.detectron2 import Detectron2Run
from tests.support.ranks import launch
from tests.support.records import differences, harm


def text_run(folder, dicts, guarded=True, prepare=lambda trainer: None, **changes):
    def build():
        trainer = TextTrainer(text_config(folder, dicts, **changes))
        trainer.register_hooks([mmguard.detectron2_hook(rank_timeout=60)] if guarded else [])
        prepare(trainer)
        return trainer

    return Detectron2Run(folder, build)


def test_character_ids_beyond_the_vocabulary(tmp_path, clean, capsys):
    chinese = text_records(clean, (5, 6830, 96))
    assert "Target 6830 is out of bounds" in harm(text_run(tmp_path / "stock", chinese, False))

    guarded = text_run(tmp_path / "guarded", chinese)
    with pytest.raises(GuardError) as caught:
        guarded.train()
    message = str(caught.value)
    assert "6830 went into nll_loss in roi_heads.recognizer.criterion, which has 97" in message
    assert "NUM_CLASSES" not in message.upper()
    assert "run_step" not in vars(guarded.runner)
    size = int(re.search(r"raise MODEL.BATEXT.VOC_SIZE from 96 to at least (\d+)", message)[1])
    assert text_run(tmp_path / "fixed", chinese, vocabulary=size).train().logged() == []
    assert "[target-range]" in harm(text_run(tmp_path / "short", chinese, vocabulary=size - 1))

    (incident,) = guarded.incidents
    assert main(["replay", "--trust", str(incident)]) == 1
    replayed = capsys.readouterr().out
    assert "The fault is reproduced" in replayed and "MODEL.BATEXT.VOC_SIZE from 96" in replayed
    (tmp_path / "fix.yaml").write_text(f"MODEL:\n  BATEXT:\n    VOC_SIZE: {size}\n")
    assert main(["replay", "--trust", str(incident), "--config", str(tmp_path / "fix.yaml")]) == 0
    assert "With this config the fault is gone" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_crop_that_breaks_the_resize_in_a_worker(tmp_path, clean):
    dicts, workers = text_records(clean), {"DATALOADER.NUM_WORKERS": 1}
    dicts[5]["crop"] = 20, 20, 40, 0
    stock = text_run(tmp_path / "stock", dicts, False, **workers)
    assert "cannot convert float NaN to integer" in harm(stock)

    guarded = text_run(tmp_path / "guarded", dicts, **workers).train()
    (finding,) = guarded.findings
    assert (finding["code"], finding["files"]) == ("pipeline-error", [image(clean, 5)])
    assert "ResizeShortestEdge raised ValueError" in finding["message"]
    assert "keeps at least one pixel" in finding["message"]
    assert (guarded.counters["replaced"], guarded.counters["skipped"]) == (1, 0)


def one_rank_runs_out(rank, folder, root, guarded):
    def prepare(trainer):
        def allocate(*_):
            if (rank, trainer.iter) == (1, 2):
                faults.exhaust_memory()

        trainer.model.module.roi_heads.recognizer.register_forward_pre_hook(allocate)

    run = text_run(folder, text_records(root), guarded, prepare).train()
    return run.findings, [weight.detach() for weight in run.runner.model.parameters()]


def test_one_of_two_ranks_runs_out_of_memory(tmp_path, clean):
    stock = launch(2, tmp_path / "stock", one_rank_runs_out, clean, False)
    assert [outcome.exit_code for outcome in stock] == [1, 1]
    assert "allocate" in stock[1].value and "allocate" not in stock[0].value

    first, second = launch(2, tmp_path / "guarded", one_rank_runs_out, clean, True)
    (finding,) = first.value[0]
    assert (finding["code"], finding["ranks"], finding["iteration"]) == ("out-of-memory", [1], 3)
    assert "SOLVER.IMS_PER_BATCH" in finding["message"]
    assert all(map(torch.equal, first.value[1], second.value[1]))


def test_without_these_faults_the_run_is_untouched(tmp_path, clean):
    runs = [text_run(tmp_path / str(on), text_records(clean), on).train() for on in (True, False)]
    assert differences(*runs) == [] and runs[0].logged() == []
