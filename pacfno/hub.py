"""Models on the Hugging Face hub, named as timm names them: `hf-hub:owner/repository`, or with `@revision`."""

import logging
from contextlib import suppress
from pathlib import Path

from pacfno.errors import ModelError

PREFIXES = ("hf-hub:", "hf_hub:")
CONFIG = "config.json"
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


def is_hub(name: str) -> bool:
    return name.startswith(PREFIXES)


def download(name: str) -> Path:
    """The weights file in the hub's cache, with timm's config.json beside it if the repository has one."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # its retries would bury the one-line error
    repository, _, revision = name.partition(":")[2].partition("@")
    failures: list[Exception] = []
    for file in WEIGHT_FILES:
        try:
            weights = Path(hf_hub_download(repository, file, revision=revision or None))
            with suppress(EntryNotFoundError):
                hf_hub_download(repository, CONFIG, revision=revision or None)
            return weights
        except (EntryNotFoundError, HfHubHTTPError, OSError, ValueError) as error:
            failures.append(error)
    raise ModelError(
        f"cannot fetch {name} ({str(failures[0]).strip().splitlines()[0]}); "
        "check the name and the network, and log in with `hf auth login` if it is private"
    )
