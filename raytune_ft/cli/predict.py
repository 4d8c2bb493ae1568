"""The `predict` command."""

from typing import Annotated

import typer

from raytune_ft import api
from raytune_ft.cli import output
from raytune_ft.cli.jobs import AsJson
from raytune_ft.cli.models import AnyModel, Endpoint, FromStage, LlamaCpp, TrustCode
from raytune_ft.cli.output import print_json, quietly, say


def predict(
    model: AnyModel,
    data: Annotated[str, typer.Argument(metavar="FILE", help="The rows to answer, with or without their labels.")],
    out: Annotated[str, typer.Option(metavar="FILE", help="Where to write: .csv, .tsv, .jsonl or .parquet.")],
    column: Annotated[str, typer.Option(metavar="NAME", help="The name of the new column.")] = "prediction",
    top_k: Annotated[
        int | None, typer.Option(min=1, metavar="K", help="Also give the K likeliest answers, with probabilities.")
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="The longest answer; that of the model's training if left out.")
    ] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="How to read the rows, as in a job's `data`.")
    ] = None,
    as_trained: Annotated[
        bool,
        typer.Option("--as-trained/--as-given", help="Start from how training read its rows, or from --set alone."),
    ] = True,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Spread the rows over this many Ray workers, here or at RAY_ADDRESS.")
    ] = None,
    stage: FromStage = None,
    endpoint: Endpoint = None,
    llama_cpp: LlamaCpp = None,
    trust_remote_code: TrustCode = False,
    as_json: AsJson = False,
) -> None:
    """Write every row of a file, in order, with the model's greedy answer added. It resumes where it was stopped."""
    from raytune_ft.cli.progress import TerminalWatcher
    from raytune_ft.cli.tables import short_path

    with quietly():
        result = api.predict(
            model,
            data,
            out=out,
            column=column,
            top_k=top_k,
            max_tokens=max_tokens,
            settings=settings,
            as_trained=as_trained,
            workers=workers,
            stage=stage,
            endpoint=endpoint,
            llama_cpp=llama_cpp,
            trust_remote_code=trust_remote_code,
            watcher=TerminalWatcher(),
        )
    if as_json:
        print_json(result.to_json())
    else:
        say(
            output.out,
            "wrote",
            "green",
            f"{short_path(result.out)}: {result.rows:,} rows, {result.answered:,} answered",
        )
