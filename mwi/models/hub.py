"""A checkpoint's files on the Hugging Face hub, at `hf://user/repo[@revision][/folder]`."""

from __future__ import annotations

import re
from pathlib import Path

from mwi.viz.progress import for_downloads

_ADDRESS = re.compile(r"hf://([\w.-]+/[\w.-]+)(?:@([\w.-]+))?((?:/\w[\w.+-]*)*)/?")


class NoSuchFileError(FileNotFoundError):
    """The file is neither on the hub nor, if that cannot be reached, in its cache."""


def is_address(model: object) -> bool:
    return isinstance(model, str) and model.startswith("hf://")


def download(address: str, name: str) -> Path:
    """The latest copy of one file, in the hub's cache. Offline, it is the one that is there."""
    from huggingface_hub import errors, hf_hub_download

    if not (parts := _ADDRESS.fullmatch(address)):
        raise ValueError(f"{address!r} is not of the form hf://user/repo[@revision][/folder]")
    repository, revision, folder = parts.groups()
    file = f"{folder}/{name}".lstrip("/")
    try:
        return Path(
            hf_hub_download(repository, file, revision=revision, tqdm_class=for_downloads())
        )
    except errors.LocalEntryNotFoundError as error:
        raise NoSuchFileError(
            f"{file} of {repository} is not in the cache, and the hub could not be reached"
        ) from error
    except errors.EntryNotFoundError as error:
        raise NoSuchFileError(
            f"{address} holds no {name}; upload the folder that mwi.train_model wrote"
        ) from error
    except Exception as error:  # the kinds depend on the hub's version, and on its HTTP library
        raise FileNotFoundError(
            f"cannot download {file} of {repository} ({type(error).__name__}). Check the name "
            "and any revision; for a private repository, run `hf auth login` first"
        ) from error
