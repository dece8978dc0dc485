"""Checks that runtime/test_distributed.py runs on two real processes. Each rank writes a result file for each check."""

import contextlib
import datetime
import gc
import pickle
import time
import traceback
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from helpers import (
    BrightnessMetric,
    ToyGenerator,
    create_source,
    create_tiny_detector,
    get_logged_steps,
    get_training_state,
    seed_all,
)
from reference_fixtures import TARGET_COLOUR, TargetErrorMetric, create_image_to_image_source
from shapes import CLASSES, render_shapes
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader

import ganeval
from ganeval.csed.predictors.object_detectors import load_detector
from ganeval.models.frozen_model import hash_weights
from ganeval.pd import fitting
from ganeval.runtime import distributed
from ganeval.runtime.isolation import prepare_for_sampling

IMAGES, LABELS = render_shapes(40)


def train_generator(metrics=None, *, sharded=False, **callback_options):
    """Train for three steps, with an evaluation after each if there are `metrics`.

    Returns:
        The generator, the final training state and the reports.
    """
    seed_all()
    generator = ToyGenerator()
    if sharded:
        from torch.distributed.fsdp import fully_shard  # The minimum supported PyTorch version lacks it.

        mesh = init_device_mesh("cpu", (2,))
        fully_shard(generator.body, mesh=mesh)
        fully_shard(generator, mesh=mesh)
    optimizer = torch.optim.Adam(generator.parameters())
    loader = accelerator.prepare(DataLoader(torch.arange(21), 4))
    if not sharded:
        generator, optimizer = accelerator.prepare(generator, optimizer)
    callback = None
    if metrics:
        source = create_source(generator)
        callback = ganeval.Callback(source, metrics, every=1, log_dir="logs", on_error="raise", **callback_options)

    seed_all(rank)
    reports = []
    for step, batch in enumerate(loader, 1):  # The last batch is incomplete, so gather_for_metrics would truncate.
        with contextlib.nullcontext() if sharded else accelerator.accumulate(generator):
            images = generator(torch.randn(len(batch), 8) + rank, batch % 5)
            accelerator.backward(images.square().mean())
            optimizer.step()
            optimizer.zero_grad()
        if callback is not None:
            reports.append(callback(step))
    return generator, get_training_state(generator), reports


def build_callback(metrics, log_dir, **options):
    return ganeval.Callback(create_source(ToyGenerator()), metrics, log_dir=log_dir, **options)


def save_detector(directory, seed):
    seed_all(seed)
    model, processor = create_tiny_detector()
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return hash_weights(model)


def check_training_is_unchanged_and_scalars_match_single_process():
    real = ganeval.from_images(IMAGES, prompts=[CLASSES[label] for label in LABELS])
    batch_sizes = []
    metrics = [
        ganeval.PixelDistance(real, precision="float32"),
        ganeval.ConceptDistance(ganeval.fit_classifier(real)),
        BrightnessMetric(lambda batch: batch_sizes.append(len(batch))),
    ]
    generator, state, reports = train_generator(metrics, num_samples=17, accelerator=accelerator)
    _, expected_state, _ = train_generator()
    assert state == expected_state
    for report in reports:
        assert [sample.index for sample in report.samples] == list(range(17))
    assert batch_sizes[1:] == [9 - rank] * 3
    assert metrics[0].heatmaps(IMAGES[:2]).shape == (2, 32, 32)

    def evaluate_on_single_process():
        return ganeval.evaluate(create_source(generator), metrics, num_samples=17, batch_size=9).scalars

    assert reports[-1].scalars == ranks.run_on_main(evaluate_on_single_process)


def check_paired_training_is_unchanged_and_matches_single_process():
    def train_restorer(evaluates):
        seed_all()
        restorer = torch.nn.Sequential(torch.nn.Conv2d(3, 3, 1), torch.nn.BatchNorm2d(3), torch.nn.Dropout(0.1))
        restorer, optimizer = accelerator.prepare(restorer, torch.optim.Adam(restorer.parameters()))
        source = ganeval.from_generator(restorer, inputs=IMAGES[:7] // 2, targets=IMAGES[:7], value_range=(-3, 3))
        metrics = [ganeval.ReconstructionError(precision="float32")]
        callback = ganeval.Callback(source, metrics, every=1, log_dir="pairs", on_error="raise") if evaluates else None
        seed_all(rank)
        for step in (1, 2):
            loss = restorer(torch.randn(2, 3, 8, 8)).abs().mean()
            if callback:
                callback(step)
            accelerator.backward(loss)
            optimizer.step()
        return get_training_state(restorer), callback, lambda: ganeval.evaluate(source, metrics).scalars

    state, callback, evaluate_on_single_process = train_restorer(evaluates=True)
    report = callback(3)
    assert [sample.index for sample in report.samples] == list(range(7))
    assert report.scalars == pytest.approx(ranks.run_on_main(evaluate_on_single_process), rel=0.01)
    assert state == train_restorer(evaluates=False)[0]


def check_fewer_samples_than_ranks_are_evaluated():
    _, _, reports = train_generator([ganeval.PixelDistance(IMAGES)], num_samples=1)
    assert [len(report.samples) for report in reports] == [1, 1, 1]


def check_main_rank_receives_all_targets():
    report = ganeval.evaluate(create_image_to_image_source(), TargetErrorMetric(), accelerator=accelerator)
    colours = {sample.target and sample.target.getpixel((0, 0)) for sample in report.samples}
    assert colours == {TARGET_COLOUR if rank == 0 else None}


def check_fsdp_training_is_unchanged():
    _, state, reports = train_generator([BrightnessMetric()], sharded=True, num_samples=5, batch_size=2)
    generator, expected_state, _ = train_generator(sharded=True)
    assert state == expected_state
    assert len(reports[-1].samples) == 5
    with pytest.raises(ValueError, match="every rank must sample"):
        ganeval.evaluate(create_source(generator), [BrightnessMetric()])


def check_unsupported_dtensor_parameters_are_refused():
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    def evaluate_module(module):
        ganeval.evaluate(create_source(module), [BrightnessMetric()], num_samples=4, accelerator=accelerator)

    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("data", "tensor"))
    module = ToyGenerator()
    parallelize_module(module.body[0], mesh["tensor"], ColwiseParallel())
    with pytest.raises(ValueError, match=r"ToyGenerator.body.0.weight is a DTensor.*Tensor parallelism"):
        evaluate_module(module)

    fully_shard(module, mesh=mesh["data"])
    with pytest.raises(ValueError, match="combine FSDP with tensor parallelism"):
        evaluate_module(module)

    # A two-dimensional mesh alone is hybrid sharding, which is supported.
    evaluate_module(fully_shard(ToyGenerator(), mesh=mesh))

    parent = fully_shard(torch.nn.Sequential(ToyGenerator()), mesh=mesh["tensor"])
    with pytest.raises(ValueError, match="fully_shard was applied to a parent module"):
        evaluate_module(parent[0])


def check_dtensor_buffer_is_restored():
    from torch.distributed.tensor import Shard, distribute_tensor

    buffer = distribute_tensor(torch.arange(4.0), init_device_mesh("cpu", (2,)), [Shard(0)])
    module = torch.nn.Module()
    module.register_buffer("state", buffer)
    with prepare_for_sampling([module]):
        module.state.add_(1)
        module.state = module.state * 2
    assert module.state is buffer
    assert buffer.full_tensor().tolist() == [0, 1, 2, 3]


def check_ranks_sample_with_main_buffers():
    module = torch.nn.Module()
    module.register_buffer("intensity", torch.tensor(10 + rank))
    module.register_buffer("cache", torch.zeros(1 + rank))
    source = ganeval.from_function(
        lambda prompts, _: module.intensity.to(torch.uint8).expand(len(prompts), 3, 8, 8), modules=[module]
    )
    report = ganeval.evaluate(source, [BrightnessMetric()], num_samples=4, accelerator=accelerator)
    assert report.scalars["brightness/mean"] == 10
    assert module.intensity == 10 + rank


def check_fsdp_environment_does_not_skip_weights():
    expected_digest = ranks.run_on_main(lambda: save_detector("detector", 0))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCELERATE_USE_FSDP", "true")
        patch.setenv("FSDP_CPU_RAM_EFFICIENT_LOADING", "true")
        assert load_detector("detector")._frozen_model.digest == expected_digest


def check_different_weights_are_refused():
    ranks.run_on_main(lambda: [save_detector(f"detector{seed}", seed) for seed in range(2)])
    source = ganeval.from_images(IMAGES[:2], prompts=["a dog"] * 2)
    with pytest.raises(ValueError, match=r"YolosForObjectDetection .* differ between ranks"):
        ganeval.evaluate(source, [ganeval.ConceptDistance(f"detector{rank}")], accelerator=accelerator)


def check_all_ranks_recover_from_out_of_memory_on_one_rank():
    failing_rank = None

    def exhaust_memory(batch):
        if rank == failing_rank:
            torch.empty(2**60, dtype=torch.uint8)

    callback = build_callback([BrightnessMetric(exhaust_memory)], "failing", every=1, num_samples=8, batch_size=2)
    failing_rank = 1
    assert callback(1) is None
    failing_rank = 0
    assert callback(2) is None
    failing_rank = None
    assert callback(3) is not None
    assert get_logged_steps("failing", "brightness/mean") == [3]


def check_metric_failure_on_one_rank_does_not_affect_other_metrics():
    failing_metric = BrightnessMetric()
    failing_metric.name = "failing"
    callback = build_callback([failing_metric, BrightnessMetric()], "partial", every=1, num_samples=8)
    failing_metric.fail = lambda batch: 1 / (1 - rank)
    report = callback(1)
    assert list(report.failures) == ["failing"]
    assert len(report.worst("brightness")) == 8


def check_budget_schedules_same_steps_on_all_ranks():
    callback = build_callback([BrightnessMetric()], "budget", budget=0.5, num_samples=4)
    evaluated_steps = []
    for step in range(1, 200):
        torch.ones(300 + 200 * rank, 300).sum()  # The training step takes a different time on each rank.
        if callback(step):
            evaluated_steps.append(step)
    assert evaluated_steps
    assert ranks.run_on_all_ranks(lambda: evaluated_steps) == [evaluated_steps, evaluated_steps]


def check_accelerate_checkpoint_restores_metric_state():
    options = {"every": 1, "num_samples": 8, "accelerator": accelerator}
    accelerator.free_memory()
    saved_metric = ganeval.PixelDistance(IMAGES)
    callback = build_callback([saved_metric], "saved", **options)
    callback(1)
    accelerator.save_state("checkpoint")
    callback.close()

    restored_metric = ganeval.PixelDistance(IMAGES)
    callback = build_callback([restored_metric], "saved", **options)
    accelerator.load_state("checkpoint")
    callback.close()
    np.testing.assert_array_equal(restored_metric.heatmaps(IMAGES[:2]), saved_metric.heatmaps(IMAGES[:2]))


def check_fit_gives_same_detector_on_all_ranks_and_in_checkpoint():
    metric = ganeval.PixelDistance(IMAGES).fit(
        IMAGES.flip(2), steps=3, accelerator=accelerator, checkpoint="fit.safetensors"
    )
    main_heatmaps, other_heatmaps = ranks.run_on_all_ranks(lambda: metric.heatmaps(IMAGES[:2]))
    loaded_heatmaps = ganeval.PixelDistance.load("fit.safetensors").heatmaps(IMAGES[:2])
    assert metric.validation["steps"] == 3
    np.testing.assert_array_equal(other_heatmaps, main_heatmaps)
    np.testing.assert_array_equal(loaded_heatmaps, main_heatmaps)


def check_failed_checkpoint_during_fit_raises_on_all_ranks():
    Path("file").touch()
    metric = ganeval.PixelDistance(IMAGES)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fitting, "CHECKPOINT_INTERVAL_SECONDS", 0)
        with pytest.raises((OSError, RuntimeError), match="file"):
            metric.fit(IMAGES.flip(2), steps=3, accelerator=accelerator, checkpoint="file/fit.safetensors")


def check_records_are_sent_only_to_main_rank():
    class LargeRecordMetric(BrightnessMetric):
        def measure(self, batch):
            return [bytes(2**20)] * len(batch)

        def summarise(self, samples, records):
            return ganeval.Result({"count": len(records)})

    payload_sizes = []
    all_gather_object = torch.distributed.all_gather_object

    def record_all_gather(results, local_object, group):
        assert group is not torch.distributed.group.WORLD
        assert torch.distributed.get_backend(group) == "gloo"
        payload_sizes.append(len(pickle.dumps(local_object)))
        all_gather_object(results, local_object, group=group)

    source = create_source(ToyGenerator())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.distributed, "all_gather_object", record_all_gather)
        report = ganeval.evaluate(source, [LargeRecordMetric()], num_samples=4, accelerator=accelerator)
    assert report.scalars["brightness/count"] == 4
    assert 0 < max(payload_sizes) < 2**16


def check_barrier_timeout_skips_only_one_evaluation():
    callback = build_callback([BrightnessMetric()], "slow", every=1, num_samples=4)
    callback(1)
    has_report = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(distributed, "SETUP_TIMEOUT_SECONDS", 0.1)
        for step, timeout_seconds in ((2, 60), (3, 0.1), (4, 60)):
            patch.setattr(distributed, "STEP_TIMEOUT_SECONDS", timeout_seconds)
            time.sleep(1 - rank)
            has_report.append(callback(step) is not None)
    assert has_report == [True, False, True]


def check_setup_on_one_rank_raises_and_can_be_retried():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(distributed, "SETUP_TIMEOUT_SECONDS", 0.5)
        if rank == 0:
            with pytest.raises(ValueError, match="every rank"):
                build_callback([BrightnessMetric()], "logs", every=1)
    accelerator.wait_for_everyone()
    callback = build_callback([BrightnessMetric()], "retried", every=1, num_samples=4)
    assert callback(1) is not None


CHECKS = [function for name, function in list(globals().items()) if name.startswith("check_")]

if __name__ == "__main__":
    process_group_options = InitProcessGroupKwargs(backend="gloo", timeout=datetime.timedelta(seconds=90))
    accelerator = Accelerator(
        cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2, kwargs_handlers=[process_group_options]
    )
    assert accelerator.num_processes == 2
    rank = accelerator.process_index
    ranks = distributed.RankGroup(accelerator)
    gc.freeze()  # Collections then skip the imported modules' objects, which is much faster.
    for check in CHECKS:
        result_path = Path(f"{check.__name__}.{rank}")
        try:
            check()
            result_path.write_text("passed")
        except Exception:
            result_path.write_text(traceback.format_exc())
        gc.collect()  # Otherwise the next check would compare this check's networks between ranks.
        accelerator.wait_for_everyone()
    accelerator.end_training()
