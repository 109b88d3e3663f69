"""Access to the Hugging Face Hub, from which pretrained weights are downloaded."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import constants, try_to_load_from_cache

from fewshift.utils.errors import FewshiftError, InputError

WEIGHTS_FILE = "model.safetensors"
_MAX_TIMEOUT_SECONDS = 2_000_000  # `poll` takes milliseconds as a 32-bit integer


def find_cached_weights(repository: str | None) -> str | None:
    """Return the path of an earlier download, without the Hub query that is slow offline."""
    file = repository and try_to_load_from_cache(repository, WEIGHTS_FILE)
    return file if isinstance(file, str) else None


@contextmanager
def guard_download(name: str) -> Iterator[None]:
    """Configure the Hub's client, and raise `InputError` if the download of model `name` fails."""
    # The client reads the variable when it is imported, and its Xet extension at each download.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    constants.HF_HUB_DISABLE_TELEMETRY = os.environ["HF_HUB_DISABLE_TELEMETRY"] != "0"
    for timeout in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        setattr(constants, timeout, min(getattr(constants, timeout), _MAX_TIMEOUT_SECONDS))
    try:
        yield
    except (MemoryError, FewshiftError):
        raise
    except Exception as error:  # the exception type depends on the Hub client and the proxy
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise InputError(
            f"Cannot download the weights of {name} ({reason}). They are downloaded once, from "
            "huggingface.co: check the network and any proxy, and try again. Without a network, "
            "copy them to this machine and pass "
            f"--backbone FILE.safetensors --architecture {name}."
        ) from error
