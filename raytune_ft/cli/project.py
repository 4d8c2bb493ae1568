"""The commands around a job: starting one, editing it, examining the machine and tidying up."""

import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.filesize import decimal
from rich.text import Text

from raytune_ft.cli.jobs import AsJson
from raytune_ft.cli.output import chatter_to, harmless, out, print_json, say
from raytune_ft.cli.tables import new_table, short_path, show
from raytune_ft.core.errors import InputError

if TYPE_CHECKING:
    from raytune_ft.pipeline.cleaning import Result

_USUAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def init(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where to write.")] = Path(),
    data: Annotated[str | None, typer.Option(metavar="FILE", help="Write one job, for these rows.")] = None,
    label: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The column to predict from the others, in a table.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"That job's model; {_USUAL_MODEL} if left out.")
    ] = None,
    kind: Annotated[
        str | None,
        typer.Option(
            help="cpt, sft, mcq, dpo, orpo, kto, reward, grpo, distill or generate; chosen by the rows if left out."
        ),
    ] = None,
    teacher: Annotated[
        str | None, typer.Option(metavar="NAME", help="A model to learn from, by --kind distill or generate.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="How to read the rows, such as columns.prompt=ask."),
    ] = None,
) -> None:
    """Write starter jobs, clusters and data, or with --data a job for your own file. Overwrites nothing."""
    folder = folder.expanduser()
    if data is not None:
        _init_for_data(folder, data, model or _USUAL_MODEL, kind, label, teacher, settings or [])
    elif label or model or kind or teacher or settings:
        raise InputError(
            "--label, --model, --teacher, --kind and --set describe the job for a file; name that with --data"
        )
    else:
        _init_starters(folder)


def _init_starters(folder: Path) -> None:
    from raytune_ft.pipeline.starters import starter_files, write_new

    files = starter_files()
    written = write_new(folder, files)
    places = dict.fromkeys(place.parts[0] + "/" * (len(place.parts) > 1) for place in written)
    if written:
        say(out, "wrote", "green", f"{', '.join(places)} in {folder.absolute()}")
    if len(written) < len(files):
        say(out, "kept", "yellow", f"{len(files) - len(written)} of the {len(files)} files, which were there already")
    _say_next(
        *([] if folder.resolve() == Path.cwd() else [(["cd", _as_argument(folder)], "")]),
        *(
            (["raytune-ft", "run", place.as_posix()], found[1].decode())
            for place, content in files.items()
            if (found := re.search(rb"(?m)^# Start here: it (.+?)\.", content))
        ),
        (["raytune-ft", "init", "--data", "FILE", "--model", "NAME"], "writes a job for your own rows"),
    )


def _init_for_data(
    folder: Path, data: str, model: str, kind: str | None, label: str | None, teacher: str | None, settings: list[str]
) -> None:
    from raytune_ft.config.document import parse_arguments
    from raytune_ft.data.sources import Source
    from raytune_ft.pipeline.model_lookup import find_model
    from raytune_ft.pipeline.starters import schema_file, write_new

    source, spec = parse_arguments(Source, "--data", {"path": data}, settings), find_model(model)
    from raytune_ft.data.left_over import LeftOver, flow
    from raytune_ft.pipeline.first_job import first_job

    try:
        job = first_job(source, spec, folder, kind, label, find_model(teacher) if teacher else None)
    except LeftOver as error:
        setting = shlex.quote(f"columns={flow(error.columns)}")
        raise InputError(f"{error}\nGive the line here with --set, as in --set {setting}") from None
    except InputError as error:
        if "`" not in str(error):
            raise
        remedy = "Give such a setting here with --set, as in --set columns.prompt=my_column"
        remedy += "" if label or "--label" in str(error) else ", or name the column to predict with --label"
        raise InputError(f"{error}\n{remedy}") from None
    place = Path(f"{job.name}.yaml")
    if not write_new(folder, {place: job.text.encode()}):
        raise InputError(f"{folder / place} is there already; move it away, or name another folder")
    write_new(folder, schema_file())
    say(out, "wrote", "green", f"{folder / place}, with one {job.kind} stage for {job.rows:,} rows")
    for note in job.notes:
        say(out, "note", "yellow", note)
    if job.lacks:
        say(out, "to do", "yellow", job.lacks)
    _say_next(
        (["raytune-ft", "check", _as_argument(folder / place)], "shows what would be trained on"),
        (["raytune-ft", "run", _as_argument(folder / place)], ""),
    )


def _as_argument(path: Path) -> str:
    return f"./{path}" if str(path).startswith("-") else str(path)


def _say_next(*steps: tuple[list[str], str]) -> None:
    commands = [harmless(shlex.join(words)) for words, _ in steps]
    out.print("\nNext:")
    for command, (_, remark) in zip(commands, steps, strict=True):
        gap = " " * (max(map(len, commands)) - len(command))
        out.print(Text.assemble(f"  {command}", (f"{gap}  # {remark}" if remark else "", "dim")), soft_wrap=True)


def schema() -> None:
    """Print the JSON Schema of the job file, for an editor."""
    from raytune_ft.config.schema import job_schema

    print_json(job_schema())


def doctor(as_json: AsJson = False) -> None:
    """Show this machine's devices, versions and optional tools, and what is wrong with them."""
    with chatter_to(None):
        from raytune_ft.pipeline.doctor import examine

        found = examine()
    (print_json if as_json else _show_findings)(found)


def _show_findings(found: dict[str, Any]) -> None:
    devices = found["devices"]
    machine = {
        "system": f"{found['platform']}, Python {found['python']}",
        "CPUs": f"{devices['cpus']}, with {devices['memory_gb']} GB of memory",
        "GPUs": ", ".join(f"{gpu['name']} ({gpu['memory_gb']} GB)" for gpu in devices["gpus"]) or "none with CUDA",
        "trains on": f"{devices['chosen']}, in {devices['dtype']}" if devices["chosen"] else "nothing",
        "Ray": found["ray"],
        **{name: f"{place['free_gb']} GB free at {place['path']}" for name, place in found["folders"].items()},
    }
    extras = {
        name: (extra["version"] or "installed") if extra["installed"] else f"not installed: {extra['install']}"
        for name, extra in found["extras"].items()
    }
    tools = {
        name: f"{tool['problem']} (for {tool['for']})" if tool["problem"] else tool["path"]
        for name, tool in found["tools"].items()
    }
    versions = {name: version or "not installed" for name, version in found["versions"].items()}
    sections = {"Machine": machine, "Versions": versions, "Optional packages": extras, "Optional programs": tools}
    for title, lines in sections.items():
        out.print(title, style="bold")
        for name, text in lines.items():  # not a table, which would break a command over lines
            out.print(f"  {name:16}{harmless(text)}", soft_wrap=True)
        out.print()
    for problem in found["problems"]:
        say(out, "problem", "red", problem)
    if not found["problems"]:
        out.print("No problems found.", style="green")
    out.print("To check that training works on this device, run: raytune-ft selftest")


def clean(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A run's folder.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Remove them.")] = False,
    as_json: AsJson = False,
) -> None:
    """List the results that changed settings have superseded, and with --yes remove them."""
    from raytune_ft.pipeline.cleaning import old_results, remove_superseded
    from raytune_ft.pipeline.store import RunStore
    from raytune_ft.storage.remote import is_uri

    if is_uri(folder):
        raise InputError("clean works on a folder, not on object storage")
    results = (remove_superseded if yes else old_results)(RunStore.open(folder))
    superseded = [result for result in results if result.needed_by is None]
    size = sum(result.bytes for result in superseded)
    if as_json:
        kept = [_as_json(result) for result in results if result.needed_by]
        print_json({"superseded": list(map(_as_json, superseded)), "kept": kept, "bytes": size, "removed": yes})
        return
    if results:
        table = new_table(
            f"Earlier results in {harmless(short_path(results[0].folder.parent))}", ["folder", ""], ["size"]
        )
        for result in results:
            fate = ("removed" if yes else "superseded") + ("" if result.finished else ", unfinished")
            fate = f"kept for {result.needed_by}" if result.needed_by else fate
            table.add_row(harmless(result.folder.name), harmless(fate), decimal(result.bytes))
        show(table)
        out.print()
    if not superseded:
        out.print("Nothing is superseded.")
    elif yes:
        out.print(f"Freed {decimal(size)}.")
    else:
        command = shlex.join(["raytune-ft", "clean", folder, "--yes"])
        out.print(harmless(f"To free {decimal(size)}, run: {command}"), soft_wrap=True)


def _as_json(result: "Result") -> dict[str, Any]:
    return vars(result) | {"folder": str(result.folder)}
