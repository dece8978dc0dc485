from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from helpers import ConstantDetector, ToyGenerator, create_source, load_events
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import ganeval
from ganeval.reports.cards import CARD_HEIGHT, CARD_WIDTH, Card
from ganeval.reports.trackers import log_to_tracker

CARDS = {"pd/worst": Card("")}
CARD_SHAPE = (CARD_HEIGHT, CARD_WIDTH, 3)


@pytest.mark.slow
def test_summary_group_sorts_first_and_every_tag_is_described(labelled, classifier):
    metrics = [ganeval.PixelDistance(labelled), ganeval.ConceptDistance(classifier)]
    source = create_source(ToyGenerator())
    callback = ganeval.Callback(source, metrics, every=1, num_samples=20, log_dir="logs", on_error="raise")
    callback(1)
    callback(2)

    (event_path,) = Path("logs").glob("*tfevents*")
    values = [value for event in LegacyEventFileLoader(str(event_path)).Load() for value in event.summary.value]
    assert sorted({value.tag for value in values})[:7] == [
        "_summary/1 findings",
        "_summary/2 pd/separation",
        "_summary/3 csed/mean",
        "_summary/4 csed/missing",
        "_summary/5 csed/failing",
        "_summary/5 pd/worst",
        "_summary/6 samples",
    ]
    for value in values:
        description = value.metadata.summary_description
        assert description, value.tag
        if value.HasField("simple_value"):
            assert any(direction in description for direction in ("lower", "higher", "best")), value.tag


def test_text_tab_has_full_prompt_and_edits(real):
    source = ganeval.from_images(real[:1], prompts=["a dog, 一只猫"])
    ganeval.Callback(source, ganeval.ConceptDistance(ConstantDetector()), every=1, log_dir="logs", on_error="raise")(1)
    (event,) = load_events("logs").Tensors("samples/captions/text_summary")
    assert "| a dog, 一只猫 | insert dog &#40;1.00&#41; |" in event.tensor_proto.string_val[0].decode()


@pytest.mark.parametrize("name", ["aim", "clearml"])
def test_single_image_tracker_receives_array(name):
    tracker = SimpleNamespace(name=name, log=Mock(), log_images=Mock())
    log_to_tracker(tracker, {"pd/mean": 0.5}, CARDS, 7)
    tracker.log.assert_called_once_with({"pd/mean": 0.5}, step=7)
    assert tracker.log_images.call_args.args[0]["pd/worst"].shape == CARD_SHAPE


@pytest.mark.parametrize(("run_step", "expected_step"), [(3, 7), (100, 100)])
def test_wandb_step_never_decreases(run_step, expected_step):
    tracker = SimpleNamespace(name="wandb", log=Mock(), tracker=Mock(step=run_step))
    log_to_tracker(tracker, {"pd/mean": 0.5}, {}, 7)
    tracker.log.assert_called_once_with({"pd/mean": 0.5, "ganeval/step": 7}, step=expected_step)


def test_step_of_shared_wandb_run_is_not_read():
    run = SimpleNamespace(settings=SimpleNamespace(mode="shared"), define_metric=Mock())
    tracker = SimpleNamespace(name="wandb", log=Mock(), tracker=run)
    log_to_tracker(tracker, {"pd/mean": 0.5}, {}, 7)
    tracker.log.assert_called_once_with({"pd/mean": 0.5, "ganeval/step": 7}, step=None)


def test_mlflow_receives_valid_metric_names():
    tracker = SimpleNamespace(name="mlflow", log=Mock())
    log_to_tracker(tracker, {"csed/missing/potter's wheel (a, b)": 0.5, "csed/missing/../x.": 1.0}, {}, 7)
    expected = {"csed/missing/potter_s wheel _a_ b_": 0.5, "csed/missing/_/x": 1.0}
    tracker.log.assert_called_once_with(expected, step=7)


def test_comet_receives_images_through_its_client():
    client = Mock()
    log_to_tracker(SimpleNamespace(name="comet_ml", log=Mock(), tracker=client), {}, CARDS, 7)
    (image,) = client.log_image.call_args.args
    assert image.shape == CARD_SHAPE
    assert client.log_image.call_args.kwargs == {"name": "pd/worst", "step": 7}


def test_dvclive_receives_images_through_its_client():
    client = Mock()
    log_to_tracker(SimpleNamespace(name="dvclive", log=Mock(), tracker=client), {}, CARDS, 7)
    file_name, image = client.log_image.call_args.args
    assert file_name == "pd/worst/7.png"
    assert image.shape == CARD_SHAPE
