"""Score the samples that a training run writes to disk, one step at a time, and optionally watch for new steps."""

import json
import sys
from argparse import Namespace
from contextlib import closing
from pathlib import Path

from ganeval.cli.pairs import attach_pairs, is_paired
from ganeval.cli.scoring import create_metrics, encode_report_summary, needs_captions
from ganeval.evaluation import Evaluator
from ganeval.measurement import FailurePolicy
from ganeval.protocols import BaseSource, Metric
from ganeval.reports.best_checkpoint import BestRecord, get_monitored_tag, update_best_record
from ganeval.reports.log_writer import LogWriter
from ganeval.reports.report import Report
from ganeval.reports.serialization import check_destination
from ganeval.reports.text import format_cell, list_key_scalars
from ganeval.runtime.distributed import RankGroup
from ganeval.sources.grids import parse_tile_size
from ganeval.sources.training_runs import TrainingRun

MAX_FINDINGS_CHARACTERS = 200  # In a step's summary line.


def score_training_run(args: Namespace) -> None:
    run = TrainingRun(
        args.directory,
        prompts=args.prompts,
        real_directory=args.real,
        pair_directories=[path for path in (args.inputs, args.targets) if path] if is_paired(args) else [],
        step_pattern=args.step_pattern,
        read_captions=needs_captions(args),
        tile_size=parse_tile_size(args.tile) if args.tile else None,
        tile_padding=args.tile_padding,
        value_range=args.value_range,
        watch=args.watch,
        settle_seconds=args.settle,
    )
    if not run.root.is_dir() and not args.watch:
        raise FileNotFoundError(f"--by-step requires an existing directory, got {run.root}.")
    log_directory = Path(args.logdir or run.root / "ganeval")
    with closing(LogWriter(log_directory)) as log_writer:
        log_writer.check_writable()
        processed_steps = log_writer.get_logged_steps()
        best = log_writer.load_best_record()
        if processed_steps:
            print(f"Skipping {len(processed_steps)} steps that are already logged in {log_directory}.", file=sys.stderr)
        print(f"View the curves with: tensorboard --logdir {log_directory}", file=sys.stderr)

        metrics: list[Metric] = []
        skipped_count = 0
        for step, file_names in run.iterate_new_steps(processed_steps):
            processed_steps.add(step)
            try:
                source = attach_pairs(args, run.create_source(file_names))
                metrics = metrics or create_metrics(args, source)
                best = _score_step(args, source, metrics, step, log_writer, best)
            except ValueError as error:
                if not metrics:  # No step has been set up yet, so the arguments are invalid.
                    raise
                print(f"warning: step {step} is skipped. {error}", file=sys.stderr)
                skipped_count += 1

    if best and not args.json:
        print(f"The best is step {best.step}.")
    if skipped_count:
        raise ValueError(f"{skipped_count} steps were skipped. Run the same command to retry them.")


def _score_step(
    args: Namespace,
    source: BaseSource,
    metrics: list[Metric],
    step: int,
    log_writer: LogWriter,
    best: BestRecord | None,
) -> BestRecord | None:
    """Evaluate, save, log and print one step, and return the updated `best`."""
    report_directory = Path(args.out, f"step-{step}") if args.out else None
    if report_directory:
        check_destination(report_directory)
    sample_count = args.num_samples and min(args.num_samples, source.size)
    evaluator = Evaluator(
        source, metrics, sample_count, args.batch_size, RankGroup(), args.device, args.include_real_images
    )
    report = evaluator.run(failure_policy=FailurePolicy.RAISE_ALL)
    report.step = step

    note_count = len(report.notes)
    best = update_best_record(best, report, evaluator.pop_results(), step)
    for note in report.notes[note_count:]:
        print(f"step {step}: {note}", file=sys.stderr)

    if report_directory:
        report.save(report_directory)
    log_writer.write_report(report, step, best)  # This is the last write, because it marks the step as complete.
    if args.json:
        line = json.dumps({"step": step, "is_best": report.is_best} | encode_report_summary(report))
    else:
        line = _format_summary_line(report)
    print(line, flush=True)
    return best


def _format_summary_line(report: Report) -> str:
    printed_tags = (get_monitored_tag(report), *(f"{metric}/mean" for metric in report.metrics))
    line = f"step {report.step}: {len(report.scored_samples)} images"
    for scalar in list_key_scalars(report):
        if scalar.tag in printed_tags:
            line += f", {scalar.label} {scalar.value}"
    if report.findings:
        finding_kinds = dict.fromkeys(finding.kind for finding in report.findings)
        line += f". Findings: {format_cell(', '.join(finding_kinds), MAX_FINDINGS_CHARACTERS)}"
    return line
