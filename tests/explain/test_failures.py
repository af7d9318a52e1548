"""First errors and their follow-on errors, the frame to look at, ranks, and several failures."""

from itertools import chain, zip_longest

import pytest

from tests.explain.logs import (
    ASSERTED,
    BCE,
    LOADER,
    OOM,
    SITE,
    aborted,
    answer,
    assertions,
    codes,
    errors,
    header,
    in_worker,
    launcher,
    losses,
    notes,
    on_rank,
    said,
    told,
    traceback,
)

LABEL = "t >= 0 && t < n_classes"
PEER = "RuntimeError: [../third_party/gloo/transport/tcp/pair.cc:534] Connection closed by peer"
REDUCE = (f"{SITE}/mmengine/dist/dist.py", 97, "all_reduce", "torch_dist.all_reduce(data)")
HANDLING = "\nDuring handling of the above exception, another exception occurred:\n\n"


def interleaved(*outputs):
    return "".join(chain.from_iterable(zip_longest(*outputs, fillvalue="")))


def test_assertion_is_first_wherever_it_is_printed():
    for parts in [
        (assertions(LABEL), traceback(ASSERTED)),
        (traceback(ASSERTED), assertions(LABEL)),
    ]:
        log = "".join(parts) + aborted() + launcher(-6)
        assert codes(log) == ["label-range"]
        assert "my_head.py:88" in told(log) and "ChildFailedError" not in told(log)


@pytest.mark.parametrize(
    "later",
    [
        "RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`",
        "RuntimeError: cuDNN error: CUDNN_STATUS_MAPPING_ERROR",
        "RuntimeError: numel: integer multiplication overflow",
    ],
)
def test_whatever_a_ruined_gpu_raises_next_follows_on(later):
    log = assertions(LABEL) + traceback(later)
    assert codes(log) == ["label-range"] and "Follow-on error" in told(log)


def test_assigner_that_swallowed_an_assertion():
    warning = "ota.py:73: UserWarning: OOM RuntimeError is raised due to the huge memory cost\n"
    assert codes(assertions(BCE) + warning + traceback(ASSERTED)) == ["bce-range"]
    went_on = losses([2.0]) + warning + losses([1.9], start=50)
    assert codes(went_on) == [] and notes(went_on) == ["survived"]


def test_frame_is_called_innocent_only_when_it_may_be():
    crash = assertions(LABEL) + traceback(ASSERTED)
    assert "not the cause" in told(crash)
    assert "not the cause" not in told(
        f"$ CUDA_LAUNCH_BLOCKING=1 python tools/train.py a.py\n{crash}"
    )
    assert "not the cause" not in told(traceback("IndexError: Target 4 is out of bounds."))


def test_last_frame_outside_torch_and_last_of_the_users_own():
    log = traceback(
        OOM,
        (r"C:\Users\Zoë\my project\neck.py", 12, "forward", "return self.fpn(x)"),
        (r"C:\conda\Lib\site-packages\mmdet\models\necks\fpn.py", 160, "forward", "y = conv(x)"),
        (r"C:\conda\Lib\site-packages\torch\nn\modules\conv.py", 459, "forward", "F.conv2d(x)"),
    )
    assert (
        r"At mmdet\models\necks\fpn.py:160, in forward: y = conv(x) "
        r"Called from C:\Users\Zoë\my project\neck.py:12, in forward"
    ) in told(log)


@pytest.mark.parametrize(
    "frame",
    [
        "/content/head.py in loss(self, x)\n     86     a = 1\n---> 88     y = ce(x)\n     89 \n",
        "File /content/head.py:88, in loss(self, x)\n     86 a = 1\n---> 88 y = ce(x)\n     89 b\n",
        '  File "/content/head.py", line 88, in loss\n    y = ce(x)\n        ^^^^^\n',
    ],
)
def test_notebooks_and_newer_pythons(frame):
    log = f"IndexError      Traceback (most recent call last)\n{frame}\n"
    log += "IndexError: Target 4 is out of bounds."
    assert codes(log) == ["label-range"]
    assert "At /content/head.py:88, in loss: y = ce(x) Likely" in told(log)


def test_workers_error_counts_and_not_its_wrapper():
    log = in_worker("KeyError: 'mask'", LOADER)
    assert codes(log) == ["unknown"]
    assert "KeyError: 'mask' At mmdet/datasets/pipelines/loading.py:71" in told(log)


def test_chain_is_one_failure_named_by_what_is_known():
    known, unknown = traceback(OOM), traceback("KeyError: 'x'")
    assert codes(known + HANDLING + unknown) == codes(unknown + HANDLING + known) == ["memory"]
    assert codes(known + unknown) == ["memory", "unknown"]


@pytest.mark.parametrize("form", ["[rank{}]: ", "[default{}]:", "{}: ", "[1,{}]<stderr>:"])
def test_ranks_that_print_in_turns(form):
    waiting = [on_rank(rank, traceback(PEER, REDUCE), form) for rank in (0, 2)]
    failing = on_rank(1, "a\nb\n" + traceback(OOM), form)
    log = losses([2.0], 3) + interleaved(waiting[0], failing, waiting[1]) + launcher()
    assert codes(log) == ["memory"]
    assert "(on rank 1)" in told(log) and "At /home/ana/det/heads/my_head.py:88" in told(log)


def test_ranks_without_prefixes():
    crash = (assertions(BCE, 8) + traceback(ASSERTED)).splitlines(keepends=True)
    lines = losses([2.0, 1.9, 1.8, 1.7]).splitlines(keepends=True)
    log = interleaved(lines, ["", *lines]) + interleaved(crash, crash) + launcher()
    assert codes(log) == ["bce-range"] and answer(log).loss_lines == 4
    assert "(16 times)" in told(log) and "my_head.py:88" in told(log)


def test_ranks_that_print_into_each_others_lines():
    log = traceback("IndexError\n: IndexErrorTarget 5 is out of bounds.: ")
    assert codes(log) == ["label-range"]


def test_launchers_report_alone():
    assert codes(launcher()) == ["echo"]
    killed = traceback(PEER, REDUCE) + launcher(-9)
    assert codes(killed) == ["host-memory"] and "dist.py" not in told(killed)


def test_each_run_is_judged_by_its_own_settings():
    crash = traceback("IndexError: Target 4 is out of bounds.")
    log = header(3, classes=5) + crash + header(3, batch=32) + losses([2.0], 3) + traceback(OOM)
    assert codes(log) == ["label-range", "memory"]
    assert "5 class names" in told(log) and "batch size is 32" in told(log)


def test_report_with_a_title_and_the_settings_last():
    log = (
        "I get CUDA error: device-side assert triggered on my data\n**Error traceback**\n```\n"
        + said("Start running, host: a@b")
        + assertions(LABEL)
        + traceback(ASSERTED)
        + "```\n**Environment**\n"
        + header(2, classes=5)
    )
    assert codes(log) == ["label-range"] and "it needs 5" in told(log)


def test_restarts_are_told_once():
    log = (header() + losses([2.0]) + traceback(OOM)) * 30
    assert codes(log) == ["memory"]
    assert len(errors(log)[0].facts.repeats) == 29


def test_many_failures_fit_two_screens():
    names = [a + b for a in "abcdefghijklmnop" for b in "abcdefghij"]
    log = "".join(header() + losses([2.0]) + traceback(f"KeyError: '{name}'") for name in names)
    assert told(log).startswith("Found 100 problems or more.")
    assert len(str(answer(log)).splitlines()) <= 60


def test_errors_that_did_no_harm():
    ignored = "Exception ignored in: <function _Iter.__del__>\n" + traceback("OSError: closed")
    warned = said("could not import apex: ImportError: no module", level="WARNING")
    warned += "a.py:3: UserWarning: fell back, as of RuntimeError: no ninja\nError:\n"
    log = warned + losses([2.0]) + traceback("OSError: upload failed") + losses([1.9], start=50)
    assert codes(log + ignored) == []
    assert "went on after line 12: OSError: upload failed" in told(log)


def test_what_the_hook_survived_is_no_failure():
    finding = "mmguard [pipeline-error] a.jpg\n  AssertionError: failed to load image"
    log = said(finding, 3, "WARNING") + losses([2.0], 3)
    assert codes(log) == [] and notes(log) == ["hook"]
    assert codes(losses([2.0], 3) + said(finding, 3, "WARNING")) == []
    assert codes(log + said(finding, 3, "WARNING") + assertions(BCE)) == ["bce-range"]
    assert "NanGuardHook" not in told(log + traceback(OOM))
    assert codes(log + traceback("mmguard.findings.GuardError: mmguard [skip-limit]")) == ["guard"]


def test_usual_warnings_of_a_healthy_start():
    log = (
        "image.py:13: UserWarning: Failed to load image Python extension: a.so: undefined symbol\n"
        '  warn(f"Failed to load image Python extension: {e}")\n'
        "conv.py:456: UserWarning: Plan failed with a cudnnException: CUDNN_STATUS_NOT_SUPPORTED\n"
    )
    optional = "ModuleNotFoundError: No module named 'apex'\n"
    log += header().replace(said("Start running")[:-1], optional + said("Start running")[:-1])
    assert optional in log and codes(log + losses([2.0, 1.9])) == []


def test_assertion_quoted_without_its_thread():
    assert codes(f"Assertion `{BCE}` failed.\n...\n" + traceback(ASSERTED)) == ["bce-range"]
    on_a_cpu = traceback(
        "RuntimeError: Assertion `cur_target >= 0 && cur_target < n_classes' failed."
    )
    assert codes(on_a_cpu) == ["label-range"] and "not the cause" not in told(on_a_cpu)


def test_traceback_that_is_cut_short_takes_no_other_line_for_its_message():
    log = traceback("")[:-1] + "sys.platform: linux\nTorchVision: 0.8.2\n"
    assert "Line 6: not recognised. The traceback ends before its message" in told(log)


def test_detectron2_names_the_term_after_its_message():
    crash = traceback(
        "FloatingPointError: Loss became infinite or NaN at iteration=27!\n"
        "loss_dict = {'loss_cls': tensor(nan, device='cuda:0'), 'loss_box_reg': 0.25}"
    )
    log = "ERROR [06/08 11:20:45 d2.engine.train_loop]: Exception during training:\n" + crash * 2
    assert codes(log) == ["nan"] and "=27! In loss_dict, loss_cls is nan. (2 times)" in told(log)


def test_an_empty_validation_comes_first_only_if_it_may_have_caused_the_crash():
    start = header() + losses([2, 1.5]) + said("The testing results of the whole dataset is empty.")
    call = (f"{SITE}/mmengine/runner/runner.py", 1841, "call_hook", "raise TypeError(f'{e}')")
    wrong = "TypeError: Own.after_val_epoch() got an unexpected keyword argument 'metrics'"
    assert codes(start + traceback(wrong, call)) == ["hook-signature", "no-detections"]
    assert codes(start + traceback("KeyError: 'coco/bbox_mAP'", call))[0] == "no-detections"
