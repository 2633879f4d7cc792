"""Locate a workload's data and checkpoints: in a folder, or under a prefix in a bucket."""

import posixpath
import re

from trainmark.core.errors import UsageError
from trainmark.workload.schema import Workload

FILE_SYSTEMS = ("local_fs", "parallel_fs")
OBJECT_STORES = ("s3", "aistore")

_SCHEMES = {"s3": "s3", "ais": "aistore"}
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+]*)://(.*)", re.S)


def store_name(workload: Workload) -> str:
    """Return the store's key: that of `storage.storage_type`, unless a URL implies an object store."""
    stated = workload.key_of("store", workload.storage.storage_type)
    for path in (workload.dataset.data_folder, workload.storage.storage_root):
        if re.match(r"(s3|ais):(?!//)", path, re.I):
            raise UsageError(f"{path} is neither a folder nor a URL; write s3://BUCKET/PATH")
    url = _URL.match(workload.dataset.data_folder) or _URL.match(workload.storage.storage_root)
    if not url or stated not in (*FILE_SYSTEMS, *OBJECT_STORES):
        return stated
    if url[1].lower() not in _SCHEMES:
        raise UsageError(f"{url[0]}: no store takes {url[1]}:// addresses; give a folder or s3://BUCKET/PATH")
    return stated if stated in OBJECT_STORES else _SCHEMES[url[1].lower()]


def bucket_and_prefix(workload: Workload) -> tuple[str, str]:
    """Return the data's bucket and key prefix. The prefix is empty, or ends in a slash."""
    root, folder = workload.storage.storage_root, workload.dataset.data_folder
    if url := _URL.match(folder):
        root, folder = url[2], ""
    elif url := _URL.match(root):
        root = url[2]
    bucket, _, inside = root.partition("/")
    if "@" in bucket or (":" in bucket and "@" in inside):  # the second is a password that holds a slash
        raise UsageError(
            "credentials do not belong in an s3:// URL; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        )
    if not re.fullmatch(r"[A-Za-z0-9][\w.:-]*", bucket, re.A):
        raise UsageError(
            f"{bucket!r} is no bucket's name; set storage.storage_root to the bucket, or give the folder "
            "as s3://BUCKET/PATH"
        )
    path = posixpath.normpath(f"/./{inside}/{folder}").lstrip("/")
    return bucket, path and f"{path}/"


def at_checkpoints(workload: Workload) -> Workload:
    """Return a copy of the workload whose data folder is the checkpoint folder, to open a store there.

    On an object store that folder is in the root's bucket. On a file system it ignores the root.
    """
    storage, stated = workload.storage, workload.key_of("store", workload.storage.storage_type)
    root, folder = storage.storage_root, workload.checkpoint.checkpoint_folder
    if stated in FILE_SYSTEMS and not _URL.match(root):
        root = "./"
    elif stated in OBJECT_STORES and root == "./" and not _URL.match(folder):
        root = bucket_and_prefix(workload)[0]
    return workload.model_copy(
        update={
            "storage": storage.model_copy(update={"storage_root": root}),
            "dataset": workload.dataset.model_copy(update={"data_folder": folder}),
            "reader": workload.reader.model_copy(update={"odirect": False}),
        }
    )
