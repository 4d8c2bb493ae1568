"""What an export's files show to be wrong without a model being run."""

from pathlib import Path

from raytune_ft.evaluation.prompting import Prompting
from raytune_ft.evaluation.reference import Prompt
from raytune_ft.export.gguf.kinds import DTYPES
from raytune_ft.export.gguf_text import probe_chats
from raytune_ft.models.rounding import LEAST_KEPT, Kept
from raytune_ft.models.tokenizers import load_tokenizer
from raytune_ft.stage.model_settings import ModelSpec


def prompting_problems(model: ModelSpec, prompting: Prompting, folders: list[Path], prompts: list[Prompt]) -> list[str]:
    """Each saved tokenizer gets what a caller would send: the trained questions, without their system prompt."""
    trained, problems = load_tokenizer(model), []
    chats = probe_chats([prompt.messages for prompt in prompts if prompt.messages])
    texts = [trained.decode(prompt.ids) for prompt in prompts]
    for folder in folders:
        saved = load_tokenizer(ModelSpec(path=str(folder), trust_remote_code=model.trust_remote_code))
        differences = prompting.differences(trained, saved, chats)
        if any(saved.encode(text) != trained.encode(text) for text in texts):
            differences.append("its tokenizer cuts text into other tokens")
        problems += [f"{folder.name}/ prompts otherwise than training did: {case}" for case in differences[:1]]
    return problems


def rounding_problems(kept: dict[str, Kept], merged: str, gguf: str | None, metrics: dict[str, float]) -> list[str]:
    """From the weights, for each file whose answers have not shown that it keeps what was learned."""
    files = {"merged": ("the merged model", merged, "`dtype: auto` takes enough digits")}
    if gguf in DTYPES:
        files["gguf"] = (
            f"the {gguf} file",
            DTYPES[gguf],
            f"set `gguf: {'f16' if kept['float16'].is_ample else 'f32'}`",
        )
    return [
        f"{what} loses what was learned: {dtype} keeps {kept[dtype].share:.0%} of the change in the weights; {remedy}"
        for name, (what, dtype, remedy) in files.items()
        if kept[dtype].is_lost and metrics.get(f"{name}_kept", 0) < LEAST_KEPT
    ]
