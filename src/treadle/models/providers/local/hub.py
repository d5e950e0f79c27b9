"""Model files from the Hugging Face hub, downloaded once into its usual cache."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from treadle.support.errors import ModelUnavailableError

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # the hub's client reads it on import

_TIMEOUT = 10  # seconds for the hub to answer a question about a repo or a file


def fetch(repo: str, files: Sequence[str]) -> Path:
    """The folder that holds these files of a repo. Once they are cached, no network is used."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

    with _explained(repo):
        folder = cached_folder(repo)
        missing = [name for name in files if not (folder and (folder / name).is_file())]
        if folder and not missing:
            return folder
        size = sum(
            get_hf_file_metadata(hf_hub_url(repo, name), timeout=_TIMEOUT).size or 0
            for name in missing
        )
        amount = f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"
        print(f"Downloading {repo} ({amount}). This happens once.", file=sys.stderr)
        for name in files:
            path = Path(hf_hub_download(repo, name))
            folder = path.parents[name.count("/")]
            blob = path.resolve()
            for leftover in blob.parent.glob(f"{blob.name}.*.incomplete"):  # of a killed download
                leftover.unlink(missing_ok=True)
    assert folder
    return folder


def cached_folder(repo: str) -> Path | None:
    """The folder of whatever has been downloaded from a repo, if anything has."""
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    with _explained(repo):
        root = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model"))
    main = root / "refs" / "main"
    return root / "snapshots" / main.read_text().strip() if main.is_file() else None


def list_files(repo: str) -> list[str]:
    """The names of a repo's files, asked of the hub."""
    from huggingface_hub import model_info

    with _explained(repo):
        return [file.rfilename for file in model_info(repo, timeout=_TIMEOUT).siblings or []]


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    """Turn the many failures of the hub's client into one error that says what to do."""
    from httpx2 import TransportError
    from huggingface_hub import errors

    try:
        yield
    except errors.HFValidationError as error:
        raise ModelUnavailableError(
            f"{repo!r} is neither a path that exists nor a Hugging Face repo (OWNER/NAME)."
        ) from error
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        advice = (
            "Check the name; a private or gated model also needs HF_TOKEN."
            if status in (401, 403, 404)
            else "Try again later."
        )
        raise ModelUnavailableError(
            f"The Hugging Face hub did not give the model {repo!r} (HTTP {status}). {advice}"
        ) from error
    except (TransportError, ConnectionError, errors.LocalEntryNotFoundError) as error:
        raise ModelUnavailableError(
            f"The model {repo!r} is not on this machine yet, and the Hugging Face hub can't be "
            f"reached ({error}). Connect to the network for this first use, then try again."
        ) from error
    except OSError as error:
        raise ModelUnavailableError(f"The model {repo!r} can't be saved: {error}") from error
