"""The command-line arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from toughen.synthesis.config import AUGMENT_NAMES

AUGMENT_HELP = f"One or more of {', '.join(AUGMENT_NAMES)}, joined with +."
SEED_HELP = "The random seed. The same seed gives the same result."

Data = Annotated[
    str,
    Argument(
        help="A directory with one subdirectory or file per class, or with train/ and test/ of that form; "
        "a CSV of path and class; a zip of either; or the name of a data set, such as cifar10."
    ),
]
Run = Annotated[Path, Argument(help="The directory that `toughen train` wrote.")]
ModelPath = Annotated[Path, Argument(help="A directory from `toughen train`, or a .zip file from `toughen export`.")]
Out = Annotated[Path, Option(help="A new or empty directory, or this command's own to resume it.")]
Json = Annotated[bool, Option("--json", help="Print only JSON on standard output.")]
Ood = Annotated[list[Path] | None, Option(help="A directory of images from no known class. May be repeated.")]
Score = Annotated[
    str | None,
    Option(help="The unknown score: softmax, max-logit, energy, knn, mahalanobis or, by default, combined."),
]
Backgrounds = Annotated[Path | None, Option(help="A directory of images to render behind meshes and cut-outs.")]
Audit = Annotated[bool, Option("--audit", help="Also measure robustness to corruptions and attacks. Takes minutes.")]

Task = Annotated[str | None, Option(help="photos, people or objects. By default it is selected from the data.")]
Model = Annotated[
    str | None,
    Option(
        help="A timm name, hf-hub:OWNER/NAME, a directory that timm saved, or one of compact, compact-wide, "
        "paper-resnet18 and paper-cnn. By default it is selected from the data."
    ),
]
Pretrained = Annotated[bool | None, Option(help="Whether a timm model starts pretrained. By default it does.")]
Size = Annotated[int | None, Option(help="The side of the images in pixels. By default it is selected from the data.")]
Freeze = Annotated[
    bool | None,
    Option(
        help="Fit only a head to a frozen backbone, or train the whole network. "
        "By default it is frozen, unless another option requires training."
    ),
]
Rate = Annotated[float | None, Option(help="The network's learning rate. By default a safe one for its family.")]
Device = Annotated[
    str | None, Option(help="cpu, cuda or cuda:INDEX. By default a CUDA GPU if there is one. Apple's GPU is not used.")
]
Crop = Annotated[str | None, Option(help="face crops every image to its largest face; none keeps the whole image.")]
Epochs = Annotated[int | None, Option(help="Passes over the training images. By default the model's recipe decides.")]
Steps = Annotated[int | None, Option(help="Training steps, instead of --epochs.")]
BatchSize = Annotated[int | None, Option(help="Images per step, summed over all processes.")]
Holdout = Annotated[float | None, Option(help="The fraction of each class to hold out if there is no val split.")]
Accept = Annotated[
    float | None, Option(help="The fraction of known images that the unknown threshold accepts. By default 0.95.")
]
