"""The commands and their options. Each imports its own work, so that `--help` is quick."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from .._errors import AsyncInferError
from ._text import CommandError, one_line

app = typer.Typer(
    help="Inspect, run, join and benchmark ONNX models.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

ModelPath = Annotated[Path, typer.Argument(help="An ONNX file.")]
Inputs = Annotated[
    list[str] | None,
    typer.Argument(
        help="A .npy, .npz or .json file; NAME=FILE; NAME=JSON; or - for JSON on standard input.",
    ),
]
Backends = Annotated[
    list[str] | None,
    typer.Option("--backend", "-b", metavar="NAME", help="Use this backend. May be repeated."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"asyncinfer {version('asyncinfer')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


@app.command()
def backends(as_json: AsJson = False) -> None:
    """List the engines and devices, and why any cannot be used."""
    from ._inspect import show_backends

    show_backends(as_json)


@app.command()
def inspect(model: ModelPath, backend: Backends = None, as_json: AsJson = False) -> None:
    """Show a model's features, batching and backends."""
    from ._inspect import show_model

    show_model(model, backend or [], as_json)


@app.command()
def run(
    model: ModelPath,
    inputs: Inputs = None,
    select: Annotated[
        list[str] | None,
        typer.Option("--select", "-s", metavar="NAME", help="Only this output. May be repeated."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write a .npy, .npz or .json file.")
    ] = None,
    backend: Backends = None,
    as_json: AsJson = False,
) -> None:
    """Run a model once."""
    from ._run import run_model

    run_model(model, inputs or [], select or None, output, backend or None, as_json)


@app.command()
def join(
    first: Annotated[Path, typer.Argument(help="The model that runs first.")],
    second: Annotated[Path, typer.Argument(help="The model that it feeds.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="Where to save the result.")],
    link: Annotated[
        list[str] | None,
        typer.Option(
            "--link",
            "-l",
            metavar="OUTPUT=INPUT",
            help="Feed an output (or input) of FIRST to an input of SECOND. May be repeated. "
            "By default, like names link, or else a sole output and input.",
        ),
    ] = None,
    keep_outputs: Annotated[
        bool, typer.Option("--keep-outputs", help="Keep the unlinked outputs of FIRST.")
    ] = False,
    prefix: Annotated[
        str | None, typer.Option(help="Put this before the input and output names of SECOND.")
    ] = None,
) -> None:
    """Join two models into one that runs them in turn."""
    from .._model._model import Model
    from ._inspect import show_features
    from ._text import split_pair

    links: dict[str, list[str]] = {}
    for source, target in (split_pair(pair, "--link", "OUTPUT=INPUT") for pair in link or []):
        links.setdefault(source, []).append(target)
    joined = Model.load(first).join(
        Model.load(second), links or None, keep_outputs=keep_outputs, prefix=prefix
    )
    joined.save(output)
    show_features(joined)


@app.command()
def bench(
    model: ModelPath,
    inputs: Inputs = None,
    dim: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=SIZE", help="Set a named size of made-up inputs; others are 1."),
    ] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="INPUT=N,N,...", help="Set the whole shape of a made-up input."),
    ] = None,
    concurrency: Annotated[
        str, typer.Option("--concurrency", "-c", metavar="N,N,...", help="Numbers of callers.")
    ] = "1,4,16,64",
    seconds: Annotated[float, typer.Option(min=0.01, help="How long each measurement runs.")] = 2.0,
    backend: Backends = None,
    plot: Annotated[Path | None, typer.Option(help="Draw a chart: .png, .svg or .pdf.")] = None,
    as_json: AsJson = False,
) -> None:
    """Measure throughput and latency by concurrency.

    The baseline is trio.to_thread over bare ONNX Runtime.
    Inputs that are not given are made up from their shapes.
    """
    from ._bench import bench_model
    from ._made_up import Sizes

    sizes = Sizes.parse(dim or [], shape or [])
    bench_model(model, inputs or [], sizes, concurrency, seconds, backend or None, plot, as_json)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line, and exit."""
    try:
        app(arguments, prog_name="asyncinfer")
    except (AsyncInferError, CommandError, OSError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename2 or error.filename}: {error.strerror}"
        typer.echo(f"error: {one_line(message)}", err=True)
        raise SystemExit(1) from None
