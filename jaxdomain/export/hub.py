"""Uploads an export to the Hugging Face Hub."""

from jaxdomain import storage
from jaxdomain.errors import InputError, RunError
from jaxdomain.export.folder import CARD_FILE, KIND


def check_model_id(model_id: str) -> None:
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(model_id)
    except ValueError as error:
        raise InputError(f"hub_model_id should look like my-team/my-model. {error}") from None


def upload(path: storage.PathLike, model_id: str, *, private: bool = True) -> str:
    """Sends an export's own files, and no others, in one commit. Returns the repository's address.

    The token is that of `hf auth login` or HF_TOKEN. A repository that is public already needs `private=False`.
    """
    import huggingface_hub as hub

    check_model_id(model_id)
    folder = storage.as_path(path)
    names = [*storage.verify(folder, KIND)["checksums"], storage.MANIFEST]
    names += [CARD_FILE] if (folder / CARD_FILE).exists() else []
    try:
        api = hub.HfApi()
        repository = api.create_repo(model_id, private=private, exist_ok=True)
        if not private or api.model_info(repository.repo_id).private:  # one that exists keeps its visibility
            files = [hub.CommitOperationAdd(name, (folder / name).read_bytes()) for name in names]
            api.create_commit(repository.repo_id, files, commit_message="Upload a jaxdomain export")
            return str(repository)
    except Exception as error:  # the Hub's client, its HTTP library and Xet share no class of errors
        raise RunError(
            f"Could not upload to {model_id}: {error}\nThe export in {folder} is intact. Check the connection and "
            "your token (`hf auth login`, or HF_TOKEN), and run the command again."
        ) from error
    raise InputError(
        f"{model_id} is public, and a vocabulary holds values from your data, so nothing was uploaded. The export in "
        f"{folder} is intact. Make the repository private, or turn hub_private off (--no-hub-private)."
    )
