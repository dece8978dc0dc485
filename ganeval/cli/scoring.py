"""The code that `score` and `generate` share: create the metrics from the arguments, run them and output the report."""

import json
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import ganeval
from ganeval.evaluation import Evaluator
from ganeval.features.metric import FeatureDistance
from ganeval.features.statistics_files import is_statistics_file, warn_of_unused_statistics
from ganeval.protocols import BaseSource, Metric
from ganeval.reports.log_writer import LogWriter
from ganeval.reports.report import Report
from ganeval.reports.schema import encode_finding
from ganeval.reports.serialization import check_destination
from ganeval.runtime.distributed import RankGroup
from ganeval.sources.image_sets import to_source
from ganeval.sources.training_runs import parse_labelled_step


def needs_captions(args: Namespace) -> bool:
    """Return whether to read the captions that are stored with the samples."""
    return not args.prompts and "csed" in (args.metrics or ["csed"])


def create_metrics(args: Namespace, source: BaseSource) -> list[Metric]:
    has_statistics = is_statistics_file(args.real)
    names = args.metrics or _select_default_metrics(args, source) + (["features"] if has_statistics else [])
    _check_reconstruction_options(args, source, names)
    real = None
    if has_statistics:
        if _list_options_requiring_real(args, names) != ["--metrics features"]:
            raise ValueError(
                f"--real is the statistics file {args.real}, so --metrics must include features. --concepts and "
                "--detector classifier require real images."
            )
    elif args.real:
        real = to_source(args.real, args.value_range, read_captions="csed" in names)
    elif options := _list_options_requiring_real(args, names):
        raise ValueError(f"--real DIR is required for {' and '.join(options)}.")

    metrics: list[Metric] = []
    if "reconstruction" in names:
        metrics.append(ganeval.ReconstructionError(luma=args.luma, crop_border=args.crop_border))
    if "pd" in names:
        metrics.append(ganeval.PixelDistance(real, weights=args.pd))
    if "csed" in names:
        metrics.append(_create_concept_distance(args, source, real))
    if "features" in names:
        if not has_statistics:
            warn_of_unused_statistics(args.real)
        metrics.append(create_feature_distance(args, real or args.real))
    return metrics


def create_feature_distance(args: Namespace, real: BaseSource | str, **options: Any) -> FeatureDistance:
    return FeatureDistance(
        real, network=args.network, allow_unpublished_weights=args.allow_unpublished_weights, **options
    )


def _select_default_metrics(args: Namespace, source: BaseSource) -> list[str]:
    # Subdirectory names may not be classes, so with these options they enable CSED only together with --detector.
    ignores_classes = args.real or args.pd or args.inputs or args.targets
    has_usable_prompts = source.has_prompts and not (source.classes and ignores_classes)
    names = ["pd"]
    if args.detector or args.concepts or has_usable_prompts:
        names.append("csed")
    if source.has_targets:
        names.append("reconstruction")
    return names


def _check_reconstruction_options(args: Namespace, source: BaseSource, metric_names: list[str]) -> None:
    if "reconstruction" in metric_names:
        if not source.has_targets:
            raise ValueError("--targets DIR is required for --metrics reconstruction.")
    elif args.luma or args.crop_border:
        raise ValueError(
            f"--luma and --crop-border require --targets and the metric reconstruction, got {', '.join(metric_names)}."
        )


def _list_options_requiring_real(args: Namespace, metric_names: list[str]) -> list[str]:
    is_used_by_option = {
        "--metrics features": "features" in metric_names,
        "--detector classifier": args.detector == "classifier",
        "--concepts": bool(args.concepts),
    }
    return [option for option, is_used in is_used_by_option.items() if is_used]


def _create_concept_distance(args: Namespace, source: BaseSource, real: BaseSource | None) -> Metric:
    judge = args.judge or "auto"
    if len(judge) == 1:
        judge = None if judge[0].lower() == "none" else judge[0]
    options: dict[str, Any] = {"judge": judge, "threshold": args.threshold, "rules": args.rules}
    if args.concepts or not source.has_prompts:  # The real images' concepts are then the target.
        options |= {"real": real, "concepts": args.concepts}
    if args.detector == "classifier":  # The classifier already has its miss rates on the real images.
        return ganeval.ConceptDistance(ganeval.fit_classifier(real), **options)
    if real and real.has_prompts:
        options["real"] = real
    if args.detector and args.detector.startswith("timm/"):
        options["detector"] = ganeval.timm_classifier(args.detector)
    elif args.detector:
        options["detector"] = args.detector
    return ganeval.ConceptDistance(**options)


def score_source(
    args: Namespace, source: BaseSource, metrics: list[Metric], report_directory: Path | None, ranks: RankGroup
) -> None:
    # Check the destinations before the evaluation.
    if report_directory:
        check_destination(report_directory)
    log_writer = LogWriter(args.logdir if ranks.is_main else None)
    log_writer.check_writable()

    evaluator = Evaluator(
        source, metrics, args.num_samples, args.batch_size, ranks, args.device, args.include_real_images
    )
    report = evaluator.run(progress=True)
    if not ranks.is_main:
        return
    print(json.dumps(encode_report_summary(report), indent=2) if args.json else report)
    if report_directory:
        report.save(report_directory)
        print(f"\nSaved the report. Open {report_directory / 'report.html'}", file=sys.stderr)
    if args.logdir:
        log_writer.write_report(report, _select_log_step(source, log_writer))
        log_writer.close()
    if report.failures:  # The exit status tells a calling script that the report is incomplete.
        raise ValueError(f"{' and '.join(report.failures)} failed. The other results are complete.")


def _select_log_step(source: BaseSource, log_writer: LogWriter) -> int:
    """Return the step in the directory's name, or else the step after the last logged one."""
    step = parse_labelled_step(Path(source.name).name)
    if step is not None:
        return step
    last_step = log_writer.get_last_step()
    return 0 if last_step is None else last_step + 1


def encode_report_summary(report: Report) -> dict[str, Any]:
    tables = {}
    for tag, table in report.tables.items():
        tables[tag] = [dict(zip(table.columns, row, strict=True)) for row in table.rows]
    return {
        "summary": report.summary,
        "samples": len(report.samples),
        "findings": [encode_finding(finding) for finding in report.findings],
        "scalars": report.scalars,
        "tables": tables,
        "settings": report.settings,
        "notes": report.notes,
    }
