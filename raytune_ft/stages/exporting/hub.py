"""Pushes an export to the Hugging Face hub, as one commit."""

from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi, get_token

from raytune_ft.core.errors import InputError, RunError
from raytune_ft.models.origin import ORIGIN_FILE
from raytune_ft.stages.export import Push

_KEPT_AT_HOME = {
    ORIGIN_FILE,
    "verification.json",
}  # they name local folders and quote prompts; the card has their facts


def check_access(push: Push) -> None:
    if not get_token():
        raise InputError(f"pushing to {push.repo} needs a token that may write: set HF_TOKEN")
    try:
        account = HfApi().whoami()
    except Exception as error:  # the hub's client lets its HTTP library's own errors through
        raise InputError(f"pushing to {push.repo}: the hub did not accept HF_TOKEN ({_cause(error)})") from error
    owner = push.repo.partition("/")[0]
    if owner.lower() not in [each["name"].lower() for each in (account, *account.get("orgs", ()))]:
        raise InputError(f"pushing to {push.repo}: HF_TOKEN belongs to {account['name']}, who is not in {owner}")
    if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise InputError(f"pushing to {push.repo}: HF_TOKEN may only read")


def upload(push: Push, export: Path) -> str:
    """Returns the model's address. The merged model goes at the top, so that the repository's name loads it."""
    files = {
        file.relative_to(export).as_posix().removeprefix("merged/"): file
        for file in sorted(export.rglob("*"))
        if file.is_file() and file.name not in _KEPT_AT_HOME
    }
    api = HfApi()
    try:
        address = api.create_repo(push.repo, private=push.private, exist_ok=True)
        additions = [CommitOperationAdd(name, file) for name, file in files.items()]
        api.create_commit(push.repo, additions, commit_message="Export from raytune-ft")
    except Exception as error:
        raise RunError(f"the push to {push.repo} failed ({_cause(error)}); the files are in {export}") from error
    return str(address)


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
