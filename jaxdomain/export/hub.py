"""Uploads an export to the Hugging Face Hub."""

import logging
from typing import Any

from jaxdomain import storage
from jaxdomain.errors import InputError, RunError
from jaxdomain.export.folder import KIND, read_export

logger = logging.getLogger(__name__)

_TOKEN = "your token (`hf auth login`, or HF_TOKEN)"


def check_model_id(model_id: str) -> None:
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(model_id)
    except ValueError as error:
        raise InputError(f"hub_model_id should look like my-team/my-model. {error}") from None


def check_access(model_id: str, *, private: bool = True) -> None:
    """Creates the repository, and refuses now what `upload` would refuse later. A Hub out of reach gets a warning."""
    import huggingface_hub as hub

    check_model_id(model_id)
    try:
        api = hub.HfApi()
        api.auth_check(_open_repository(api, model_id, private).repo_id, write=True)
    except InputError:
        raise
    except Exception as error:
        if isinstance(error, hub.errors.HfHubHTTPError) and error.response.status_code in (401, 403):
            raise InputError(
                f"Cannot upload to {model_id}: {error}\nCheck that {_TOKEN} may write there, or leave hub_model_id out."
            ) from None
        logger.warning("Could not check that an upload to %s will work: %s", model_id, error)


def upload(path: storage.PathLike, model_id: str, *, private: bool = True) -> str:
    """Sends an export's own files, and no others, in one commit. Returns the repository's address.

    The token is that of `hf auth login` or HF_TOKEN. A repository that is public already needs `private=False`.
    """
    import huggingface_hub as hub

    check_model_id(model_id)
    folder = storage.as_path(path)
    _check_holds_no_personal_table(folder)
    names = [*storage.verify(folder, KIND)["checksums"], storage.MANIFEST]
    names += [storage.README] if (folder / storage.README).exists() else []
    try:
        api = hub.HfApi()
        repository = _open_repository(api, model_id, private)
        files = [hub.CommitOperationAdd(name, (folder / name).read_bytes()) for name in names]
        api.create_commit(repository.repo_id, files, commit_message="Upload a jaxdomain export")
    except InputError as error:
        raise InputError(f"{error} The export in {folder} is intact.") from None
    except Exception as error:  # the Hub's client, its HTTP library and Xet share no class of errors
        raise RunError(
            f"Could not upload to {model_id}: {error}\nThe export in {folder} is intact. Check the connection and "
            f"{_TOKEN}, and run the command again."
        ) from error
    return str(repository)


def _check_holds_no_personal_table(folder: storage.PathLike) -> None:
    saved = read_export(folder).saved
    for held, allowed in zip(saved.dimensions, saved.stored_dimensions(), strict=True):
        if len(held.frame) > len(allowed.frame):
            raise InputError(
                f"{folder} holds the table {held.title}, which may tell of single users, so nothing was uploaded. "
                "Export the model again, which leaves that table out."
            )


def _open_repository(api: Any, model_id: str, private: bool) -> Any:
    repository = api.create_repo(model_id, private=private, exist_ok=True)
    if private and not api.model_info(repository.repo_id).private:  # one that exists keeps its visibility
        raise InputError(
            f"{model_id} is public, and a vocabulary holds values from your data, so nothing was uploaded. "
            "Make the repository private, or turn hub_private off (--no-hub-private)."
        )
    return repository
