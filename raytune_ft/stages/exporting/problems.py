"""What an export's files show to be wrong without a model being run."""

from pathlib import Path

from raytune_ft.evaluation.gguf_text import probe_chats
from raytune_ft.evaluation.prompting import Prompting
from raytune_ft.evaluation.verification import Prompt
from raytune_ft.models.gguf.kinds import DTYPES
from raytune_ft.models.rounding import Kept
from raytune_ft.models.settings import ModelSpec
from raytune_ft.models.tokenizers import load_tokenizer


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


def rounding_problems(kept: dict[str, Kept], merged: str, gguf: str | None) -> list[str]:
    """From the weights, which show a loss that is too slight for a GPU's arithmetic to show."""
    enough = "f16" if kept["float16"].is_ample else "f32"
    files = [("the merged model", merged, "`dtype: auto` takes enough digits")]
    if gguf in DTYPES:
        files.append((f"the {gguf} file", DTYPES[gguf], f"set `gguf: {enough}`"))
    return [
        f"{what} loses what was learned: {dtype} keeps {kept[dtype].share:.0%} of the change in the weights; {remedy}"
        for what, dtype, remedy in files
        if kept[dtype].is_lost
    ]
