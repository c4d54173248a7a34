"""Fetches a model's config.json from the Hugging Face Hub, or says within seconds why not."""

import os
import threading
from concurrent.futures import Future
from pathlib import Path

from huggingface_hub import (
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)

from shardcheck.errors import BadInput

CONFIG_FILE = "config.json"
PATIENCE = 8.0
"""Seconds. The client's own timeouts come from the environment, and it retries for minutes."""

_WITHOUT_THE_HUB = "give a model type, such as llama, or a folder with the config.json."


def fetch_config(repo: str) -> Path:
    """The path of config.json in the local cache. If the download fails, an older copy will do."""
    try:
        return Path(_download_in_time(repo))
    except errors.HFValidationError as error:
        raise BadInput(f"{repo!r} is neither a folder nor a hub id.", _WITHOUT_THE_HUB) from error
    except Exception as error:  # the HTTP library's errors differ between versions of the client
        if isinstance(cached := try_to_load_from_cache(repo, CONFIG_FILE), str):
            return Path(cached)
        raise _explain(repo, error) from error


def _download_in_time(repo: str) -> str:
    """Raises `TimeoutError` after `PATIENCE` seconds, and leaves the download's thread behind."""
    # The client reads HF_ENDPOINT only on import, which may have been before it was set.
    endpoint = os.environ.get("HF_ENDPOINT", "").rstrip("/") or None
    outcome: Future[str] = Future()

    def download() -> None:
        try:
            # Unlike the download, this request fails at once, without retrying.
            url = hf_hub_url(repo, CONFIG_FILE, endpoint=endpoint)
            get_hf_file_metadata(url, endpoint=endpoint)
            outcome.set_result(hf_hub_download(repo, CONFIG_FILE, endpoint=endpoint))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=download, daemon=True).start()  # A pool's thread would delay the exit.
    return outcome.result(PATIENCE)


def _explain(repo: str, error: Exception) -> BadInput:
    if isinstance(error, errors.GatedRepoError):
        return BadInput(
            f"{repo} is gated, and you have no access to it.",
            f"accept its terms on the Hub and run `hf auth login`; or {_WITHOUT_THE_HUB}",
        )
    if isinstance(error, errors.EntryNotFoundError) and isinstance(error, errors.HfHubHTTPError):
        return BadInput(f"{repo} has no {CONFIG_FILE}.", "for an adapter, name its base model.")
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        if status in (401, 403, 404):
            return BadInput(
                f"{repo} is not a folder, and the Hub has no such model for you (HTTP {status}).",
                "check the spelling; for a private or gated model, run `hf auth login`; "
                f"or {_WITHOUT_THE_HUB}",
            )
        reason = f"it answered HTTP {status}"
    elif isinstance(error, errors.OfflineModeIsEnabled):
        reason = "HF_HUB_OFFLINE is set"
    else:
        reason = str(error).strip() or f"no answer in {PATIENCE:.0f} s"
    return BadInput(
        f"The Hub could not be reached for {repo} ({reason}), and its config is not in the cache.",
        f"check the network; or {_WITHOUT_THE_HUB}",
    )
