"""The arguments that commands share."""

from typing import Annotated

from typer import Argument, Option

from feint.cli.values import NORMS

_MODELS = "file.py:name, net.onnx, timm:NAME, torchvision:NAME, hf:NAME, robustbench:NAME or a folder from feint train"

Model = Annotated[str, Argument(metavar="MODEL", help=f"{_MODELS}.")]
Data = Annotated[str, Argument(metavar="DATA", help="A folder of images, an .npz or idx file, or a data set's name.")]
AnyModel = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help=f"model.skops, {_MODELS}: "
        "a classifier of arrays, table rows or text, a speech recogniser, a detector, a segmenter or a policy.",
    ),
]
AnyData = Annotated[
    str,
    Argument(
        metavar="DATA",
        help="A folder of images, an .npz or idx file, or a data set's name; a CSV of features or texts; WAV files "
        "with transcripts; a COCO JSON or its folder; or an environment, as gym:ID or file.py:name.",
    ),
]
ProvableModel = Annotated[
    str, Argument(metavar="MODEL", help=f"model.skops, {_MODELS}: a classifier of arrays or table rows.")
]
ProvableData = Annotated[
    str, Argument(metavar="DATA", help="A folder of images, an .npz or idx file, a data set's name, or a CSV table.")
]
Norm = Annotated[str, Option(metavar="NAME", help=f"The norm of the budget: {', '.join(NORMS)}.")]
Threats = Annotated[
    list[str] | None,
    Option(
        "--threat",
        metavar="NAME:ARGS",
        help="rotation:30,3, flow:0.5, patch:5x5, blindspot:0.8,0.1 or physical. Several, or with --eps, "
        "make a union. Alone: features:0.1 for tables, words:0.2 or edits:5 for text, loudness:-25 for speech. "
        "Detectors, segmenters and policies take --eps.",
    ),
]
Target = Annotated[
    str | None,
    Option(
        metavar="CLASS",
        help="A class number or name to aim for, or a number for each sample. For speech, a phrase. For a policy, "
        "the return with which an episode passes.",
    ),
]
Seed = Annotated[int, Option(min=0, metavar="N", help="Fixes the search, and the samples that --limit takes.")]
Limit = Annotated[int | None, Option(min=1, metavar="N", help="Use a random sample of this size, or so many episodes.")]
Out = Annotated[
    str | None, Option(metavar="DIR", help="Store the run and its report here. The same command resumes it.")
]
Prove = Annotated[
    float | None, Option(min=0, metavar="SECONDS", help="Branch and bound for this long on each undecided sample.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object on standard output.")]
FailUnder = Annotated[
    float | None,
    Option(metavar="SHARE", help="Exit with 1 if the robust accuracy (or mAP, or mIoU) is below this, such as 0.4."),
]
AllowUnreliable = Annotated[
    bool,
    Option(
        "--allow-unreliable", help="Let a figure pass even if a check of its search failed, or it used only queries."
    ),
]
Weights = Annotated[str | None, Option(metavar="FILE", help="A state dict or safetensors file for the model.")]
WeightsKey = Annotated[str | None, Option(metavar="KEY", help="One state dict in that file, if several fit.")]
OutputKey = Annotated[
    str | None,
    Option(metavar="KEY", help="The index or name of the output with the scores. For one score, logit or probability."),
]
Resize = Annotated[str | None, Option(metavar="SIZE", help="Resize images to this shorter side, or to HEIGHT,WIDTH.")]
Crop = Annotated[str | None, Option(metavar="SIZE", help="Then take a central crop of this size, or HEIGHT,WIDTH.")]
Bounds = Annotated[str | None, Option(metavar="LOW,HIGH", help="The range of the inputs, if not 0,1.")]
Mean = Annotated[str | None, Option(metavar="A,B,C", help="Subtracted from the inputs before the model sees them.")]
Std = Annotated[str | None, Option(metavar="A,B,C", help="Divides them. Budgets are measured before both.")]
Defenses = Annotated[
    list[str] | None,
    Option("--defense", metavar="NAME:ARGS", help="Such as jpeg:75, or a fitted defense's file. May repeat."),
]
Label = Annotated[str | None, Option(metavar="COLUMN", help="A table's column of labels, if its name does not tell.")]
Text = Annotated[str | None, Option(metavar="COLUMN", help="Its column of text, likewise.")]
Device = Annotated[str | None, Option(metavar="NAME", help="Such as cpu or cuda. By default, cuda if there is one.")]
Devices = Annotated[
    str | None,
    Option(metavar="NAMES", help="Such as cpu or cuda, or several: cuda:0,cuda:1. By default, cuda if there is one."),
]
Ray = Annotated[
    str | None,
    Option(metavar="ADDRESS", help="Spread the work over this running Ray cluster; with --device cuda, over its GPUs."),
]
Shards = Annotated[
    int | None, Option(min=1, metavar="N", help="Cut the samples into at least so many, to have work for all devices.")
]
Timeout = Annotated[
    float | None,
    Option(
        metavar="SECONDS", help="Stop after this long, and report on the random subset of samples that is complete."
    ),
]
MaxQueries = Annotated[
    int | None, Option(min=1, metavar="N", help="Likewise, before more than N samples have passed through the model.")
]
