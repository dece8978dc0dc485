"""The command line's argument parser."""

import argparse

from ganeval import __version__

EXAMPLES = """examples:
  ganeval score samples/ --real photos/ --out report/
  ganeval score run/ --watch --real photos/
  ganeval score upscaled/ --inputs low/ --targets high/
  ganeval generate sd-1.4 --prompts prompts.txt --out samples/ --score
  ganeval filter samples/ --out kept/ --masks masks/
  ganeval train-pd --real photos/ --generated samples/ --seconds 300
  ganeval compare report-a/ report-b/
"""


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ganeval",
        description="Locate artifacts in generated images (PD), and measure their prompt adherence (CSED).",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"ganeval {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands = [
        ("score", "score a directory of generated images", _add_score_arguments),
        ("generate", "sample a diffusers model into a directory; run it again to resume", _add_generate_arguments),
        ("filter", "copy the images that PD does not flag to a new directory", _add_filter_arguments),
        ("train-pd", "train a PD detector for more steps; run it again to resume", _add_train_pd_arguments),
        ("compare", "compare saved reports, and name the better model", _add_compare_arguments),
        ("fid-stats", "save the mu and sigma of a set of images, for FID", _add_fid_stats_arguments),
        ("download", "download the default models for offline use", _add_download_arguments),
    ]
    for name, description, add_arguments in commands:
        add_arguments(subparsers.add_parser(name, help=description))
    return parser


def _add_score_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", help="the images; its metadata supplies the default prompts")
    parser.add_argument("--out", metavar="DIR", help="save the report here as JSON, CSV and HTML")
    _add_sampling_arguments(parser, default_count="all")

    group = parser.add_argument_group("a training run's directory")
    group.add_argument("--by-step", action="store_true", help="score each step's samples, and log the scores")
    group.add_argument("--watch", action="store_true", help="like --by-step, and score new steps until Ctrl-C")
    group.add_argument("--tile", metavar="SIZE", help="split each image into tiles of SIZE or WIDTHxHEIGHT pixels")
    group.add_argument("--tile-padding", type=int, metavar="N", help="pixels between tiles (default: detected)")
    group.add_argument("--step-pattern", metavar="REGEX", help="a pattern for paths, whose first group is the step")
    group.add_argument(
        "--settle", type=float, default=30, metavar="S", help="seconds to wait for more images of a step (default: 30)"
    )
    _add_scoring_arguments(parser)


def _add_generate_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a Hub id, a directory, a .safetensors file, sd-1.4, sd-2, protogen-3.4 or protogen-5.8",
    )
    parser.add_argument("--out", metavar="DIR", required=True, help="a new directory, or one to resume")
    _add_sampling_arguments(parser, default_count="one for each input or prompt, or 256; they repeat with new seeds")
    parser.add_argument("--steps", type=int, dest="num_inference_steps", metavar="N")
    parser.add_argument("--guidance", type=float, dest="guidance_scale", metavar="SCALE")
    parser.add_argument(
        "--scheduler",
        metavar="NAME",
        help="a diffusers class, or ddim, euler, euler-a, dpm++, ... (default: the model's)",
    )
    parser.add_argument("--strength", type=float, metavar="X", help="how much img2img changes --inputs, from 0 to 1")
    parser.add_argument("--negative-prompt", metavar="TEXT")
    parser.add_argument("--height", type=int)
    parser.add_argument("--width", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--config", metavar="MODEL", help="the Hub id or directory with a single file's configs")
    parser.add_argument("--dtype", choices=["float16", "bfloat16", "float32"], help="default: 16 bits on CUDA")
    parser.add_argument("--variant", metavar="NAME", help="the variant of the weights to load, such as fp16")
    parser.add_argument("--score", action="store_true", help="also score the samples, and save DIR/report")
    _add_scoring_arguments(parser)


def _add_filter_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", help="the images; it is never changed")
    parser.add_argument("--out", metavar="DIR", required=True, help="a new directory for the kept images")
    selection = parser.add_mutually_exclusive_group()
    selection.add_argument("--keep", type=int, metavar="N", help="keep the N images with the lowest PD")
    selection.add_argument(
        "--max-pd", type=float, metavar="X", help="keep the images with a PD up to X (default: the calibrated one)"
    )
    parser.add_argument("--masks", metavar="DIR", help="a new directory for the flagged images' inpainting masks")
    parser.add_argument("--link", action="store_true", help="create symbolic links instead of copies")
    parser.add_argument("--prompts", metavar="FILE", help="prompts to write to metadata.jsonl (default: those of DIR)")
    parser.add_argument("--real", metavar="DIR", help="real images, which adapt the detector and its threshold")
    parser.add_argument("--pd", metavar="FILE", help="a saved detector (default: the pretrained one)")
    parser.add_argument("--device", help="default: a GPU if there is one")
    _add_value_range_argument(parser)


def _add_train_pd_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--real", metavar="DIR", required=True)
    parser.add_argument("--generated", metavar="DIR", required=True)
    parser.add_argument("--masks", metavar="DIR", help="a segmentation mask for each real image, with the same name")
    parser.add_argument("--out", metavar="FILE", default="pd.safetensors", help="default: pd.safetensors")
    parser.add_argument("--steps", type=int, metavar="N", help="default: 2000")
    parser.add_argument("--seconds", type=float, metavar="S")
    parser.add_argument("--preset", choices=["default", "paper", "paper-mode-collapse"], default="default")
    parser.add_argument("--size", type=int, default=128, help="the maximum input size in pixels (default: 128)")
    parser.add_argument("--batch-size", type=int, metavar="N")
    _add_value_range_argument(parser)


def _add_compare_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("reports", nargs="+", metavar="REPORT", help="directories written by --out or report.save")
    parser.add_argument("--names", nargs="+", metavar="NAME", help="one name for each report (default: its path)")
    parser.add_argument(
        "--by", nargs="+", metavar="COLUMN", help="metadata columns to group by (default: up to 3 categorical ones)"
    )
    parser.add_argument("--out", metavar="PATH", help="also save the comparison to this .html file or directory")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")


def _add_fid_stats_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", help="the images")
    parser.add_argument("--out", metavar="FILE", required=True, help="a .npz file, for score --real or another tool")
    parser.add_argument("--num-samples", type=int, metavar="N", help="default: all")
    parser.add_argument("--device", help="default: a GPU if there is one")
    _add_network_arguments(parser)
    _add_value_range_argument(parser)


def _add_download_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--metrics", nargs="+", choices=["pd", "csed"], default=["pd", "csed"], help="default: both")


def _add_sampling_arguments(parser: argparse.ArgumentParser, default_count: str) -> None:
    parser.add_argument("--prompts", metavar="FILE", help=".txt, .csv, .tsv, .jsonl or .json")
    parser.add_argument("--num-samples", type=int, metavar="N", help=f"default: {default_count}")
    parser.add_argument("--batch-size", type=int, metavar="N")
    parser.add_argument("--device", help="default: a GPU if there is one")


def _add_pair_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("image-to-image")
    group.add_argument("--inputs", metavar="DIR", help="the model's input images, paired with its outputs by file stem")
    group.add_argument("--targets", metavar="DIR", help="the ground truth, paired by file stem, for PSNR and SSIM")
    group.add_argument(
        "--side-by-side",
        choices=["AtoB", "BtoA"],
        help="each file of --inputs has an input and a target, as in pix2pix",
    )
    group.add_argument("--luma", action="store_true", help="compute PSNR and SSIM on the Y channel only")
    group.add_argument(
        "--crop-border", type=int, default=0, metavar="N", help="exclude N pixels at each edge from PSNR and SSIM"
    )


def _add_scoring_arguments(parser: argparse.ArgumentParser) -> None:
    _add_pair_arguments(parser)
    group = parser.add_argument_group("scoring")
    group.add_argument(
        "--real",
        metavar="DIR",
        help="real images, for PD's separation, copy search and findings; or a .npz file with mu and sigma, for FID",
    )
    group.add_argument("--pd", metavar="FILE", help="a detector from train-pd (default: the pretrained one)")
    group.add_argument(
        "--metrics",
        nargs="+",
        choices=["pd", "csed", "features", "reconstruction"],
        help="default: pd, csed if there are prompts, and reconstruction if there are targets",
    )
    group.add_argument("--concepts", nargs="+", metavar="WORD", help="concepts to count in the samples and in --real")
    _add_network_arguments(group)
    group.add_argument(
        "--detector",
        metavar="NAME",
        help="a transformers model (default: facebook/detr-resnet-50), a YOLO name or .pt file, a timm/ classifier, "
        "or 'classifier' to fit one to the classes of --real",
    )
    group.add_argument(
        "--judge",
        action="append",
        metavar="NAME",
        help="a BLIP or chat model that answers yes-or-no questions about the prompt, or 'none'; repeat it "
        "to combine models (default: Salesforce/blip-vqa-base with the default detector and rules)",
    )
    group.add_argument(
        "--threshold", type=float, help="the minimum detection confidence (default: set by the detector; 0.6 for DETR)"
    )
    group.add_argument("--rules", choices=["default", "paper"], default="default", help="CSED's edit costs")
    group.add_argument("--logdir", metavar="DIR", help="also write TensorBoard logs here")
    group.add_argument("--json", action="store_true", help="print JSON instead of a summary")
    group.add_argument(
        "--include-real-images",
        action=argparse.BooleanOptionalAction,
        help="save all real images in the report, or none (default: inputs and targets, and the names of the others)",
    )
    _add_value_range_argument(group)


def _add_network_arguments(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--network",
        default="inception",
        metavar="NAME",
        help="for features: inception, an Inception weights file, or a DINOv2 model",
    )
    parser.add_argument(
        "--allow-unpublished-weights", action="store_true", help="accept Inception weights other than FID's"
    )


def _add_value_range_argument(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--value-range",
        nargs=2,
        type=float,
        metavar=("LOW", "HIGH"),
        help="the values of black and white in images that are not 8-bit, such as 0 4095",
    )
