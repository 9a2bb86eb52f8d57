"""The command-line interface. Each command imports its implementation lazily, so that `--help` loads no torch.

Typer shows a command's docstring as its help, and takes the description of each parameter from its annotation.
"""

import io
import logging
import os
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import toughen
from toughen.commands import options
from toughen.commands.printing import (
    print_calibration,
    print_metrics,
    print_predictions,
    print_saved_metrics,
)
from toughen.core.errors import ToughenError, escape_control_characters
from toughen.core.installation import require_full_installation
from toughen.core.memory import disable_heap_trimming, import_without_gc
from toughen.inference.prediction import DEFAULT_FPS

USER_ERROR_EXIT_STATUS = 2

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"toughen {toughen.__version__}")
        raise typer.Exit


@app.callback()
def _configure_process(
    context: typer.Context,
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Synthesize the hard examples that an image classifier lacks, train on them, and measure the gain."""
    # Read when torch is imported. Idle OpenMP threads otherwise spin, which makes a step much slower on a busy machine.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if context.invoked_subcommand not in ("predict", "serve"):
        disable_heap_trimming()


@app.command()
def demo(out: options.Out = Path("toughen-demo"), device: options.Device = None) -> None:
    """Train on one drawing of each digit, and test on real handwriting that comes with the installation."""
    toughen.demo(out, device)
    print_saved_metrics(out)


@app.command()
def synth(
    source: Annotated[str, Argument(help="One image or mesh, or labeled data in any form that `train` takes.")],
    out: options.Out,
    augment: Annotated[str | None, Option(help=f"{options.AUGMENT_HELP} Required without --format.")] = None,
    format: Annotated[str | None, Option(help="coco or yolo: write scenes of many objects with their boxes.")] = None,
    count: Annotated[int, Option(help="Images per class, or scenes with --format. A single image is one class.")] = 250,
    size: options.Size = None,
    seed: Annotated[int, Option(help=options.SEED_HELP)] = 0,
    crop: Annotated[str | None, Option(help="face or none. By default face for the renders of a single image.")] = None,
    backgrounds: options.Backgrounds = None,
) -> None:
    """Write synthetic images, and a manifest of how each was generated."""
    toughen.synth(**locals())


@app.command()
def train(
    data: options.Data,
    out: options.Out,
    augment: Annotated[str | None, Option(help=f"{options.AUGMENT_HELP} By default it depends on the data.")] = None,
    update: Annotated[bool, Option("--update", help="Update a finished run after DATA has changed.")] = False,
    detect: Annotated[bool, Option("--detect", help="Also train a detector, for `predict --every-object`.")] = False,
    seed: Annotated[int | None, Option(help=options.SEED_HELP)] = None,
    mine: Annotated[bool, Option("--mine", help="Train a network, with more steps on hard images and scenes.")] = False,
    task: options.Task = None,
    model: options.Model = None,
    pretrained: options.Pretrained = None,
    freeze: options.Freeze = None,
    size: options.Size = None,
    crop: options.Crop = None,
    epochs: options.Epochs = None,
    steps: options.Steps = None,
    batch_size: options.BatchSize = None,
    lr: options.Rate = None,
    holdout: options.Holdout = None,
    accept: options.Accept = None,
    backgrounds: options.Backgrounds = None,
    device: options.Device = None,
) -> None:
    """Train a classifier, and write a report with its metrics."""
    toughen.train(**locals())
    print_saved_metrics(out)


@app.command()
def evaluate(
    run: options.Run,
    test: Annotated[str, Option(help="Labeled images in any form that `train` takes, or COCO or YOLO annotations.")],
    ood: options.Ood = None,
    score: options.Score = None,
    audit: options.Audit = False,
    faces: Annotated[
        bool | None, Option(help="Also audit pose, lighting and occlusion. By default, for a face run.")
    ] = None,
    cifar10_c: Annotated[Path | None, Option(help="Audit on this directory of the original CIFAR-10-C files.")] = None,
    out: Annotated[Path | None, Option(help="The directory for the report. By default the run's.")] = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Evaluate a run on test images and on images of no known class."""
    print_metrics(
        toughen.evaluate(
            run, test, ood or (), score=score, audit=audit, faces=faces, cifar10_c=cifar10_c, out=out, device=device
        ),
        as_json,
    )


@app.command()
def compare(
    data: options.Data,
    out: options.Out,
    augment: Annotated[list[str], Option(help=f"Repeat it for each variant. {options.AUGMENT_HELP}")],
    ood: options.Ood = None,
    seeds: Annotated[int, Option(help="Runs per variant. Three show the variance between runs.")] = 1,
    score: options.Score = None,
    audit: options.Audit = False,
    task: options.Task = None,
    model: options.Model = None,
    pretrained: options.Pretrained = None,
    freeze: options.Freeze = None,
    size: options.Size = None,
    crop: options.Crop = None,
    epochs: options.Epochs = None,
    steps: options.Steps = None,
    batch_size: options.BatchSize = None,
    lr: options.Rate = None,
    holdout: options.Holdout = None,
    accept: options.Accept = None,
    backgrounds: options.Backgrounds = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Train with each augmentation, and report the gain of each."""
    arguments: dict[str, Any] = locals() | {"ood": ood or ()}
    del arguments["as_json"]
    print_metrics(toughen.compare(**arguments), as_json)


@app.command()
def calibrate(
    run: options.Run,
    accept: Annotated[
        float | None, Option(help="The fraction of known images to accept. By default the run's current rate.")
    ] = None,
    val: Annotated[
        str | None,
        Option(
            help="Labeled images that the run was not trained on. By default its held-out images. COCO or YOLO "
            "annotations set the threshold on boxes."
        ),
    ] = None,
    ood: options.Ood = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Set a run's unknown threshold without retraining, and print its acceptance rates."""
    print_calibration(toughen.calibrate(run, accept, val, ood or (), device=device), as_json)


@app.command()
def predict(
    model: options.ModelPath,
    paths: Annotated[list[Path], Argument(help="Images, videos or directories.")],
    csv: Annotated[Path | None, Option(help="Also write the predictions to this CSV file.")] = None,
    sort_into: Annotated[
        Path | None, Option(help="Copy each image into this directory, under its class name or `unknown`.")
    ] = None,
    draw: Annotated[
        Path | None, Option(help="Write a copy of each image or video into this directory, with its labels and boxes.")
    ] = None,
    device: options.Device = None,
    as_json: options.Json = False,
    every_face: Annotated[bool, Option("--every-face", help="Output a row and a box for each face.")] = False,
    every_object: Annotated[
        bool, Option("--every-object", help="Output a row and a box for each object. Needs `train --detect`.")
    ] = False,
    min_confidence: Annotated[
        float | None, Option(help="With --every-object, the threshold on boxes from 0 to 1. By default the model's.")
    ] = None,
    fps: Annotated[float, Option(help="The maximum number of frames to label per second of video.")] = DEFAULT_FPS,
) -> None:
    """Label images and videos with a model."""
    if model.is_dir():
        require_full_installation("Opening a run directory")
        import_without_gc("torch")
    import_without_gc("toughen.commands.predict")
    # For a single image this would only retain the memory that loading the run allocated.
    if len(paths) > 1 or paths[0].is_dir():
        disable_heap_trimming()
    predictions = toughen.predict(
        model,
        paths,
        csv=csv,
        sort_into=sort_into,
        draw=draw,
        every_face=every_face,
        every_object=every_object,
        min_confidence=min_confidence,
        fps=fps,
        device=device,
    )
    print_predictions(predictions, as_json)


@app.command()
def export(
    run: options.Run,
    out: Annotated[Path, Option(help="MODEL.zip for `predict` and `serve`, or MODEL.onnx for other runtimes.")],
    portable: Annotated[
        bool, Option("--portable", help="Write ONNX in float32 with a fixed input size, which more runtimes accept.")
    ] = False,
) -> None:
    """Write a run as one file, with its preprocessing, class names and threshold."""
    toughen.export(run, out, portable=portable)


@app.command()
def serve(
    model: options.ModelPath,
    host: Annotated[str, Option(help="The address to listen on. 0.0.0.0 admits other machines.")] = "127.0.0.1",
    port: Annotated[int, Option(help="The TCP port. 0 selects a free one.")] = 8000,
    max_body_megabytes: Annotated[float, Option(help="A larger request gets status 413.")] = 50,
    max_queue: Annotated[int, Option(help="With this many unfinished requests, another gets status 503.")] = 64,
    device: options.Device = None,
) -> None:
    """Serve a model over HTTP, with an API and a page for photos."""
    toughen.serve(**locals())


def main() -> None:
    """Run the command line. A `ToughenError` or `OSError` prints one line and exits with status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The terminal's encoding may be unable to represent a class name.
        sys.stdout.reconfigure(errors="backslashreplace")
    _configure_logging()
    try:
        app(prog_name="toughen")
    except ToughenError as error:
        _exit_with_error(str(error))
    except OSError as error:
        path_prefix = f"{error.filename}: " if error.filename else ""
        _exit_with_error(f"{path_prefix}{error.strerror or error}. Fix that and run the same command to resume.")
    except RuntimeError as error:
        # Compared by name, since the command line does not import torch.
        if type(error).__name__ != "OutOfMemoryError":
            raise
        _exit_with_error("The GPU is out of memory. Give a smaller --batch-size or --size, or --device cpu.")


def _exit_with_error(message: str) -> None:
    print(f"Error: {escape_control_characters(message)}", file=sys.stderr)
    sys.exit(USER_ERROR_EXIT_STATUS)


def _configure_logging() -> None:
    logger = logging.getLogger("toughen")
    logger.addHandler(logging.StreamHandler())
    logger.propagate = False
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    # toughen already rejects or reports the files that Pillow warns about.
    warnings.filterwarnings("ignore", module=r"PIL\.")
