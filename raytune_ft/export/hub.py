"""Pushes an export to the Hugging Face hub, as one commit."""

from pathlib import Path

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import RepositoryNotFoundError

from raytune_ft.core.errors import InputError, RunError
from raytune_ft.export.published import is_model_file, published_files
from raytune_ft.export.settings import Push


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


def check_visibility(push: Push) -> list[str]:
    """Raises InputError, or returns warnings. A push never changes who can see a repository."""
    try:
        is_private = HfApi().model_info(push.repo).private
    except RepositoryNotFoundError:
        return []
    except Exception as error:
        raise InputError(f"pushing to {push.repo}: the hub did not say who can see it ({_cause(error)})") from error
    if push.private and not is_private:
        raise InputError(
            f"{push.repo} is public, and this push is to be private. Name another repository, make that one private "
            f"on the hub, or publish the model with `push: {{repo: {push.repo}, private: false}}` (--public)"
        )
    if is_private and not push.private:
        return [f"{push.repo} is private, and stays so until you make it public on the hub"]
    return []


def upload(push: Push, export: Path) -> str:
    """Returns the model's address. An earlier model's files go in the same commit, since loaders would mix the two."""
    files, api = published_files(export), HfApi()
    try:
        address = api.create_repo(push.repo, private=push.private, exist_ok=True)
        stale = [name for name in api.list_repo_files(push.repo) if is_model_file(name) and name not in files]
        additions = [CommitOperationAdd(name, file) for name, file in files.items()]
        operations: list[CommitOperation] = [*map(CommitOperationDelete, stale), *additions]
        api.create_commit(push.repo, operations, commit_message="Export from raytune-ft")
    except Exception as error:
        raise RunError(f"the push to {push.repo} failed ({_cause(error)}); the files are in {export}") from error
    return str(address)


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
