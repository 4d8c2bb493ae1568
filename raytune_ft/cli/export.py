"""`raytune-ft export`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from raytune_ft.cli.jobs import AsJson
from raytune_ft.cli.models import FromStage, LlamaCpp, Model, TrustCode
from raytune_ft.cli.output import err, out, print_json, quietly, say, warn
from raytune_ft.core.errors import InputError, RunError
from raytune_ft.storage.remote import is_uri


def export(
    model: Model,
    folder: Annotated[
        str | None, typer.Option("--out", metavar="DIR", help="A new folder; exports/NAME if left out.")
    ] = None,
    gguf: Annotated[str | None, typer.Option(metavar="KIND", help="Also write GGUF: q8_0, f16, q4_k_m, …")] = None,
    dtype: Annotated[str, typer.Option(help="Of the merged model: auto, bfloat16, float16 or float32.")] = "auto",
    qlora_base: Annotated[str, typer.Option(help="Merge into dequantized or original weights.")] = "dequantized",
    verify: Annotated[str, typer.Option(help="Where answers differ: fail, warn, or off to skip the test.")] = "fail",
    verify_prompts: Annotated[int, typer.Option(help="How many prompts to verify on.")] = 8,
    data: Annotated[str | None, typer.Option(metavar="FILE", help="Verify on the prompts of these rows.")] = None,
    push: Annotated[str | None, typer.Option(metavar="OWNER/NAME", help="Push to this hub repository.")] = None,
    public: Annotated[bool, typer.Option("--public", help="Make a new repository public.")] = False,
    stage: FromStage = None,
    llama_cpp: LlamaCpp = None,
    converter: Annotated[
        Path | None, typer.Option(metavar="FILE", help="llama.cpp's convert_hf_to_gguf.py, to write the GGUF file.")
    ] = None,
    trust_remote_code: TrustCode = False,
    as_json: AsJson = False,
) -> None:
    """Write a model merged and as GGUF, and verify that both answer as it does."""
    from raytune_ft.cli.progress import TerminalWatcher
    from raytune_ft.config.document import parse_arguments
    from raytune_ft.export.stage import ExportStage
    from raytune_ft.pipeline.inference import find_pinned, model_of_stage, source_as_trained
    from raytune_ft.pipeline.trust import is_trusted
    from raytune_ft.stage.failures import explain

    if public and push is None:
        raise InputError("--public is for --push")
    given = {"gguf": gguf, "dtype": dtype, "qlora_base": qlora_base, "verify": verify, "verify_prompts": verify_prompts}
    given_push = None if push is None else {"repo": push, "private": not public}
    tools = {"llama_cpp": llama_cpp, "converter": converter}
    settings = parse_arguments(ExportStage, "export", given | tools | {"push": given_push}, [])
    if folder and is_uri(folder):
        raise InputError("export writes to a folder; to export to a URI, give the job a stage of kind export")
    spec = find_pinned(model_of_stage(model, stage), trust_remote_code)
    sources = (source_as_trained(spec.folder, data, [], TerminalWatcher().note),) if data else None
    name = Path(model.partition("?")[0] if is_uri(model) else model).resolve().name
    destination = _new_folder(Path(folder or Path("exports") / name))
    with quietly():
        from raytune_ft.export.work import Export
        from raytune_ft.models.devices import Device

        def show_phase(phase: str) -> None:
            err.print(phase[0].upper() + phase[1:], style="dim")

        try:
            device, trusted = Device.best().kind, is_trusted(spec.folder, trust_remote_code)
            record = Export(
                settings, spec, destination, device, data=sources, scores=trusted, on_phase=show_phase
            ).run()
        except OSError as error:
            raise RunError(f"the export to {destination} failed: {explain(error)}") from error
    if as_json:
        print_json({key: str(value) if isinstance(value, Path) else value for key, value in record.items()})
    else:
        _show(record)


def _new_folder(folder: Path) -> Path:
    """An export takes the folder's place entirely, so it must hold nothing of the user's."""
    folder = folder.expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir()) or folder == Path.cwd() or folder.is_mount()):
        raise InputError(f"{folder} is in use; delete it, or name a new folder with --out")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"can't write to {folder.parent}: {error.strerror}; choose another --out") from None
    return folder


def _show(record: dict[str, Any]) -> None:
    from raytune_ft.cli.tables import new_table, short_path
    from raytune_ft.report.words import task_score, verdict_sentence
    from raytune_ft.stage.records import RewardComparison

    metrics = record["metrics"]
    pairs = {"merged": "merged against trained", "gguf": "GGUF against merged"}
    if measured := [name for name in pairs if f"{name}_kl" in metrics]:
        table = new_table(
            f"On {metrics['tokens']} tokens of {metrics['prompts']} answers", [""], ["KL", "top-1", "learning kept"]
        )
        for name in measured:
            kept = f"{metrics[f'{name}_kept']:.0%}" if f"{name}_kept" in metrics else ""
            table.add_row(pairs[name], f"{metrics[f'{name}_kl']:.2g}", f"{metrics[f'{name}_top1']:.1%}", kept)
        out.print(table)
        out.print()
    for name, scores in record.get("task_scores", {}).items():
        found = RewardComparison(**scores)
        trained, exported = (task_score(value, found.pass_fail) for value in (found.a, found.b))
        say(out, name, "dim", f"{trained} trained, {exported} exported. {verdict_sentence(found)}")
    for name, value in record.items():
        if isinstance(value, Path) or name in ("dtype", "pushed"):
            say(out, name, "dim", short_path(value))
    for warning in record["warnings"]:
        warn(warning)
    say(out, "result", "green" if record["verified"] else "yellow", record["verification"])
