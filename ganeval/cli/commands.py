"""The subcommands. Results go to stdout, and progress and warnings go to stderr."""

import io
import json
import os
import shlex
import sys
import warnings
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

import ganeval
from ganeval.cli import generation
from ganeval.cli.filtering import filter_directory
from ganeval.cli.pairs import attach_pairs, hash_inputs, is_paired, open_inputs
from ganeval.cli.runs import score_training_run
from ganeval.cli.scoring import create_feature_distance, create_metrics, needs_captions, score_source
from ganeval.evaluation import check_positive_integer
from ganeval.pd.results import SATURATION_MESSAGE
from ganeval.reports.html import save_comparison
from ganeval.reports.redaction import shorten_path
from ganeval.reports.schema import encode_table
from ganeval.results import Table
from ganeval.runtime.distributed import RankGroup
from ganeval.sources.batching import iterate_rank_shards
from ganeval.sources.grids import TileSource, parse_tile_size
from ganeval.sources.image_sets import open_images, to_source
from ganeval.sources.pair_sets import align_prompts, open_pairs
from ganeval.sources.paired_sources import PairedImages
from ganeval.sources.prompt_files import to_prompt_rows


def run_command(args: Namespace) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Some console encodings lack "→".
    warnings.showwarning = _print_warning

    accelerator = None
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:  # torchrun and `accelerate launch` set this.
        from accelerate import Accelerator

        accelerator = Accelerator(cpu=not torch.cuda.is_available())
        args.device = accelerator.device
        RankGroup(accelerator).wait_for_ranks()
    handlers = {
        "score": score_directory,
        "generate": generate_images,
        "filter": filter_images,
        "train-pd": train_pd,
        "compare": compare_saved_reports,
        "fid-stats": save_fid_statistics,
        "download": download_models,
    }
    handlers[args.command](args, accelerator)
    if accelerator:
        accelerator.end_training()


def _print_warning(message: Any, *_: Any, **__: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)


def _check_single_process(subject: str, accelerator: Any) -> None:
    if accelerator:
        raise ValueError(f"{subject} one process, got {accelerator.num_processes}. Run ganeval without a launcher.")


def score_directory(args: Namespace, accelerator: Any) -> None:
    if args.by_step or args.watch:
        _check_single_process("--by-step and --watch require", accelerator)
        score_training_run(args)
        return
    image_prompts = None if args.tile else args.prompts
    source = open_images(
        args.directory, image_prompts, args.value_range, read_captions=needs_captions(args), is_paired=is_paired(args)
    )
    if args.tile:
        source = TileSource(source, parse_tile_size(args.tile), to_prompt_rows(args.prompts), args.tile_padding)
    source = attach_pairs(args, source)
    report_directory = Path(args.out) if args.out else None
    score_source(args, source, create_metrics(args, source), report_directory, RankGroup(accelerator))


def generate_images(args: Namespace, accelerator: Any) -> None:
    from ganeval.integrations.diffusers import from_pipeline

    ranks = RankGroup(accelerator)
    directory = Path(args.out)
    inputs = open_inputs(args) if is_paired(args) else None
    pairs = open_pairs(inputs, args.targets, args.value_range, None)
    prompts_path = Path(args.prompts) if args.prompts else None
    rows = to_prompt_rows(prompts_path) if pairs is None else align_prompts(pairs, prompts_path)
    file_names = generation.OutputNames(None if pairs is None else pairs.list_input_names())

    # Check the output directory before the model is loaded.
    settings = generation.build_settings(args, rows)
    settings["inputs"] = None if pairs is None else hash_inputs(args, pairs)
    ranks.run_on_main(lambda: generation.check_output_directory(directory, settings))

    # Load everything that can fail before any file is written.
    pipeline_source = from_pipeline(
        args.model,
        prompts_path,
        inputs=inputs,
        targets=None if inputs is None else False,  # A target of another size must not prevent saving its output.
        scheduler=args.scheduler,
        seed=args.seed,
        batch_size=args.batch_size,
        config=args.config,
        device=args.device,
        dtype=getattr(torch, args.dtype) if args.dtype else None,
        variant=args.variant,
        **_get_pipeline_call_options(args),
    )
    sample_count = pipeline_source.size if args.num_samples is None else args.num_samples
    sample_count = check_positive_integer("--num-samples", sample_count)
    source = generation.DiskBackedSource(pipeline_source, rows, directory, sample_count, file_names)
    scored_source = source if pairs is None else PairedImages(source, pairs)
    should_score = args.score or args.real or args.pd or args.metrics or args.concepts or args.targets
    metrics = create_metrics(args, scored_source) if should_score else []
    ranks.run_on_main(lambda: generation.write_manifest(directory, settings, rows, sample_count, file_names))
    ranks.run_on_all_ranks(lambda: generation.check_directory_is_shared(directory))

    if metrics:
        score_source(args, scored_source, metrics, directory / "report", ranks)
        return
    with tqdm(total=sample_count, desc="Generating", unit="image", disable=not ranks.is_main) as progress_bar:
        for indices in iterate_rank_shards(sample_count, source.batch_size, ranks):
            ranks.run_on_all_ranks(partial(source.generate_missing_files, indices))
            progress_bar.update(min(len(indices) * ranks.world_size, sample_count - progress_bar.n))
    if ranks.is_main:
        print(f"{sample_count} images are in {directory}. Score them with: ganeval score {shlex.quote(str(directory))}")


def _get_pipeline_call_options(args: Namespace) -> dict[str, Any]:
    options = {
        "num_inference_steps": args.num_inference_steps,
        "guidance_scale": args.guidance_scale,
        "strength": args.strength,
        "negative_prompt": args.negative_prompt,
        "height": args.height,
        "width": args.width,
    }
    return {name: value for name, value in options.items() if value is not None}


def filter_images(args: Namespace, accelerator: Any) -> None:
    _check_single_process("filter requires", accelerator)
    filter_directory(args)


def train_pd(args: Namespace, accelerator: Any) -> None:
    generated = to_source(args.generated, args.value_range, read_captions=False)
    overrides = {"size": args.size}
    if args.batch_size:
        overrides["batch_size"] = args.batch_size
    metric = ganeval.PixelDistance(
        args.real, value_range=args.value_range, masks=args.masks, preset=args.preset, **overrides
    )
    metric.fit(
        generated, steps=args.steps, seconds=args.seconds, checkpoint=args.out, accelerator=accelerator, progress=True
    )
    if not RankGroup(accelerator).is_main:
        return
    validation = metric.validation
    print(f"Saved {args.out} after {validation['steps']} steps.")
    if "auroc" in validation:
        print(f"On collages of held-out images: pixel AUROC {validation['auroc']:.3f}, loss {validation['loss']:.3f}.")
    if metric.detector.is_saturated:
        raise ValueError(SATURATION_MESSAGE)


def compare_saved_reports(args: Namespace, accelerator: Any) -> None:
    names = args.names or _name_reports(args.reports)
    if len(names) != len(args.reports) or len(set(names)) < len(names) or not all(map(str.strip, names)):
        raise ValueError(f"--names must be {len(args.reports)} distinct names, one for each report, got {names}.")
    reports = {name: ganeval.Report.load(path) for name, path in zip(names, args.reports, strict=True)}
    comparison = ganeval.compare_reports(reports, by=args.by)
    if args.out:
        html_path = save_comparison(reports, comparison, Path(args.out))
        print(f"Saved the comparison. Open {html_path}", file=sys.stderr)
    if args.json:  # Scripts expect a list of tables, so the summary is the last one.
        tables = [*comparison, Table("Summary", ["summary"], [[comparison.summary]])]
        print(json.dumps([encode_table(table) for table in tables], indent=2))
    else:
        print(comparison)


def _name_reports(paths: list[str]) -> list[str]:
    names = [shorten_path(path) for path in paths]
    if len(set(names)) < len(names):
        return [f"{number}: {name}" for number, name in enumerate(names, 1)]
    return names


def save_fid_statistics(args: Namespace, accelerator: Any) -> None:
    _check_single_process("fid-stats requires", accelerator)
    source = to_source(args.directory, args.value_range, read_captions=False)
    image_count = check_positive_integer("--num-samples", source.size if args.num_samples is None else args.num_samples)
    create_feature_distance(args, source, num_real=image_count).save_statistics(args.out, device=args.device)
    print(f"Saved {args.out}.")


def download_models(args: Namespace, accelerator: Any) -> None:
    """Load each default model, so that the Hub's cache receives exactly the files that loading requires."""
    from huggingface_hub import constants

    from ganeval.csed.predictors.object_detectors import load_detector
    from ganeval.csed.predictors.runners import load_judge
    from ganeval.models.cnn_features import get_cnn_extractor
    from ganeval.models.defaults import DEFAULT_BACKBONE, DEFAULT_DETECTOR, DEFAULT_JUDGE, DEFAULT_PATCH_NETWORK
    from ganeval.models.dinov2 import get_patch_extractor

    # Both PD and CSED's fit_classifier use the backbone.
    loaders: dict[str, Callable[[str, str], Any]] = {DEFAULT_BACKBONE: get_cnn_extractor}
    if "pd" in args.metrics:
        loaders[DEFAULT_PATCH_NETWORK] = get_patch_extractor
    if "csed" in args.metrics:
        loaders |= {DEFAULT_DETECTOR: load_detector, DEFAULT_JUDGE: load_judge}
    for name, load_model in loaders.items():
        load_model(name, "float32")
        print(f"Downloaded {name}.")
    print(f"Copy {constants.HF_HUB_CACHE} to the offline machine. There, set HF_HUB_CACHE to it and HF_HUB_OFFLINE=1.")
