"""Opens the storage that a `base_path` names."""

from pathlib import Path

from corkage.config.server_settings import user_cache_folder
from corkage.formats.table import holds_model, names_a_file
from corkage.storage.interface import Storage, StorageError, is_remote
from corkage.storage.local import LocalStorage


def open_storage(location: str, cache_dir: Path | None) -> Storage:
    """Opens a storage. Remote kinds are imported on demand, which keeps start-up short when none is used."""
    if not is_remote(location):
        return LocalStorage(location)
    scheme = location.partition("://")[0]
    if scheme == "hf":
        from corkage.storage.hub import HubStorage

        return HubStorage(location, cache_dir, names_a_file, holds_model)
    if scheme in ("s3", "gs", "az"):
        from corkage.storage.bucket import BucketStorage

        return BucketStorage(location, (cache_dir or user_cache_folder()) / "downloads", names_a_file)
    advice = "; mount the file share, or copy it to a blob container" if scheme == "azfs" else ""
    raise StorageError(f"{scheme}:// is not supported. Expected a local path, s3://, gs://, az:// or hf://{advice}")
