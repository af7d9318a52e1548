"""A sample that does not load is named, and training goes on without it."""

import os

import pytest

from mmguard import GuardError
from tests.support.common import GUARD, At, image
from tests.support.runs import LOAD, PACK, voc


def crop_to_nothing(results):
    if results["img_id"] == "train_004":
        results["img"] = results["img"][:0]
    return results


def fail(results):
    if results["img_id"] == "train_004":
        raise ValueError("no luck")
    return results


def leave_nothing(results):
    return None if results["img_id"] == "train_004" else results


def files_trained_on():
    """A hook that notes each batch's files."""
    hook = At(
        range(100), lambda _, batch: hook.seen.append([s.img_path for s in batch["data_samples"]])
    )
    hook.seen = []
    return hook


@pytest.mark.parametrize(
    "loop", [dict(epochs=2), dict(iterations=12)], ids=["epochs", "iterations"]
)
@pytest.mark.parametrize(
    "loader",
    [{}, dict(num_workers=2), dict(num_workers=2, persistent_workers=True)],
    ids=["no workers", "workers", "persistent workers"],
)
def test_missing_image(loader, loop, engine_run, data):
    os.remove(image(data, 4))
    with pytest.raises(FileNotFoundError):
        engine_run(voc(data), [], loader=loader, **loop).train()

    watch = files_trained_on()
    guarded = engine_run(voc(data), [watch, GUARD], loader=loader, **loop).train()
    (finding,) = guarded.findings
    assert (finding["code"], finding["action"]) == ("pipeline-error", "replace")
    assert (finding["files"], finding["iteration"]) == ([image(data, 4)], 3)
    assert "LoadImageFromFile raised FileNotFoundError" in finding["message"]
    assert guarded.counters == dict(
        iterations=12, skipped=0, replaced=2, dropped=0, overflows=0, rollbacks=0
    )
    assert {len(batch) for batch in watch.seen} == {2}
    assert set(sum(watch.seen, [])) == {image(data, n) for n in range(12) if n != 4}  # noqa: RUF017


@pytest.mark.slow
def test_spawned_workers(engine_run, data):
    os.remove(image(data, 1))
    loader = dict(num_workers=1, multiprocessing_context="spawn")
    assert engine_run(voc(data, indices=4), loader=loader).train().findings[0]["files"] == [
        image(data, 1)
    ]


@pytest.mark.parametrize("content", [b"", b"<html>404</html>"])
def test_broken_image(content, engine_run, data):
    with open(image(data, 4), "wb") as file:
        file.write(content)
    (told, _) = engine_run(voc(data)).train().logged()
    assert f"went on without {image(data, 4)}" in told
    assert "could not be read as an image" in told


@pytest.mark.parametrize(
    ("transforms", "culprit", "hint"),
    [
        ([crop_to_nothing, dict(type="Resize", scale=(64, 48))], "Resize", "given is empty"),
        ([fail], "fail", "ValueError: no luck"),
        ([dict(type="RandomChoice", transforms=[[fail]])], "fail", "ValueError: no luck"),
    ],
)
def test_the_transform_is_named(transforms, culprit, hint, engine_run, clean):
    (finding,) = engine_run(voc(clean, [*LOAD, *transforms, PACK])).train().findings
    assert (finding["files"], finding["facts"]["transform"]) == ([image(clean, 4)], culprit)
    assert hint in finding["message"]


def test_transform_of_a_mixing_data_set_that_always_leaves_nothing(engine_run, clean):
    pipeline = [dict(type="RandomChoice", transforms=[[leave_nothing]]), PACK]
    dataset = dict(type="MultiImageMixDataset", dataset=voc(clean, LOAD), pipeline=pipeline)
    (finding,) = engine_run(dataset).train().findings
    assert (finding["files"], finding["facts"]["transform"]) == ([image(clean, 4)], "RandomChoice")


def test_missing_partner_in_a_mosaic_is_named_and_not_the_main_image(engine_run, data):
    os.remove(image(data, 4))
    pipeline = [dict(type="Mosaic", img_scale=(64, 48)), PACK]
    dataset = dict(type="MultiImageMixDataset", dataset=voc(data, LOAD), pipeline=pipeline)
    guarded = engine_run(dataset).train()
    assert guarded.counters["replaced"] > 1
    assert [finding["files"] for finding in guarded.findings] == [[image(data, 4)]]


def test_wrong_folder_stops_with_what_the_failures_share(engine_run, data):
    os.rename(data / "JPEGImages", data / "images")
    guarded = engine_run(voc(data), epochs=5, loader=dict(num_workers=2))
    with pytest.raises(GuardError, match="11 iterations in a row") as caught:
        guarded.train()
    assert f"12 files in {data / 'JPEGImages'} failed." in str(caught.value)
    assert "probably in the config" in str(caught.value)
    assert "Each time, LoadImageFromFile raised FileNotFoundError." in str(caught.value)
    assert sum("[pipeline-error]" in line for line in guarded.logged()) == 10
    assert guarded.codes.count("pipeline-error") == 12


def test_raise_names_the_sample(engine_run, data):
    os.remove(image(data, 4))
    with pytest.raises(GuardError, match=f"stopped at {image(data, 4)}"):
        engine_run(voc(data), [dict(GUARD, on_fault="raise")], loader=dict(num_workers=2)).train()


def test_workers_that_started_before_the_hook_was_made_cost_one_warning(engine_run, clean):
    late = engine_run(voc(clean), [], iterations=3, loader=dict(num_workers=1))
    assert late.runner.train_dataloader.num_workers == 1
    late.runner.register_hook(dict(GUARD))
    (warning,) = late.train().logged()
    assert "[guard-limited]" in warning and "cannot replace failing samples" in warning


def test_a_data_set_that_filters_out_everything_fails_as_fast_as_stock(engine_run, clean):
    calls = []
    with pytest.raises(Exception, match="Cannot find valid image after 5"):
        engine_run(voc(clean, [lambda results: calls.append(1)], max_refetch=5)).train()
    assert len(calls) == 6


def test_an_error_in_mixing_lists_the_images_and_blames_none(engine_run, clean):
    def spoil(results):
        if results["img_id"] == "train_004":
            results["img"] = results["img"][..., :2]
        return results

    pipeline = [dict(type="Mosaic", img_scale=(64, 48)), PACK]
    dataset = dict(
        type="MultiImageMixDataset", dataset=voc(clean, [*LOAD, spoil]), pipeline=pipeline
    )
    (finding,) = engine_run(dataset).train().findings
    assert (finding["facts"]["transform"], finding["files"]) == ("Mosaic", [])
    assert image(clean, 4) in finding["batch"]


def test_a_bare_assert_is_shown_by_its_source_line(engine_run, clean):
    guarded = engine_run(voc(clean, [LOAD[0], dict(type="FilterAnnotations"), PACK]), epochs=2)
    with pytest.raises(GuardError, match="AssertionError: assert 'gt_bboxes' in results"):
        guarded.train()
