"""MLPerf Storage v3.0: which workloads mean that edition, its keys in trainmark's terms, and its defaults.

That edition runs on the MLCommons fork of DLIO, which is called the fork here.
"""

import contextlib
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Literal

from trainmark.core import keys
from trainmark.core.errors import UsageError
from trainmark.core.fields import Choice, Count, Flag, Maybe, Section
from trainmark.core.launch_env import find_launch_env
from trainmark.core.plug_ins import installed
from trainmark.core.units import ceil_div
from trainmark.workload.built_ins import BuiltInName
from trainmark.workload.locations import FILE_SYSTEMS, OBJECT_STORES, store_name
from trainmark.workload.names import FORK_KEYS, OPTIONS
from trainmark.workload.parquet import COLUMN_TYPES
from trainmark.workload.schema import Workload

_WORKLOADS = re.compile(r"(retinanet|flux|dlrm)_(b200|mi355|datagen)|unet3d_(b200|mi355)")
_ADDED_BY_MLPSTORAGE = (
    *("dataset.skip_listing", "dataset.listing_validation_interval"),
    *("dataset.num_files_generated", "dataset.total_disk_bytes"),
    *("storage.s3_force_path_style", f"{OPTIONS}storage_library", f"{OPTIONS}uri_scheme"),
)
_QUEUE_DEPTH = 64
_MAX_AUTOMATIC_READERS = 8
_LOCAL_URL = re.compile(r"^(direct|file)://", re.I)
_PATH_KEYS = ("storage.storage_root", "dataset.data_folder", "checkpoint.checkpoint_folder")
_WITHOUT_EFFECT = ("footer_cap", "footer_batch_size")


class _Options(Section):
    """The fork's storage options that decide something here."""

    storage_library: Choice[Literal["s3dlio", "s3torchconnector", "minio", "direct", "posix"]] = "posix"
    uri_scheme: Choice[Literal["s3", "direct", "file"]] = "s3"
    decode: Choice[Literal["raw", "arrow"]] | None = None
    prefetch_workers: Count | None = None
    max_outstanding: Count | None = None
    coalesce_rgs: Count = 1
    simulate_io: Flag = False


class _Generating(Section):
    partition_by: Maybe[str] = None
    use_s3dlio_gen: Flag = False


def implied_edition(source: str, given: Mapping[str, object], typed: Collection[str]) -> str:
    """`given` has the keys under their current names, and `typed` has them before they were renamed."""
    stated = {key for key, value in given.items() if value is not None}
    if f"{OPTIONS}s3_force_path_style" in stated and "storage.s3_force_path_style" in typed:
        stated.add("storage.s3_force_path_style")
    is_new = _WORKLOADS.fullmatch(Path(source).stem.lower()) or not stated.isdisjoint(_ADDED_BY_MLPSTORAGE)
    return "3.0" if is_new or _is_direct_fs(given) else "2.0"


def translate(given: Mapping[str, object], notes: list[str]) -> tuple[dict[str, object], bool]:
    """Replace the fork's keys by trainmark's. Also return whether they ask for O_DIRECT."""
    options = keys.build(_Options, given, OPTIONS)
    _refuse_unsupported(options, given)
    notes += [
        f"{OPTIONS}{key} has no effect, since a reader fetches each footer alone, and no more of the file."
        for key in _WITHOUT_EFFECT
        if OPTIONS + key in given
    ]
    notes += _notes_on_columns(given.get("dataset.parquet.columns"))
    own = {key: value for key, value in given.items() if key not in FORK_KEYS}
    if (
        _word(given, "evaluation.epochs_between_evals") == "0"
        and _word(given, "workflow.evaluation") != "true"
    ):
        del own["evaluation.epochs_between_evals"]  # so one of the fork's files says that it never evaluates
    if options.prefetch_workers:
        own.setdefault("reader.queue_depth", options.prefetch_workers)
    if options.decode and _word(given, "dataset.format") == "parquet":
        own.setdefault("reader.decode", options.decode == "arrow")
    is_direct = _is_direct_fs(given) or "direct" in (options.uri_scheme, options.storage_library)
    if is_direct or options.uri_scheme == "file":
        own |= _on_file_system(given)
    if is_direct:
        for key in ("reader.odirect", "checkpoint.odirect"):
            if _word(given, key) == "false":
                notes.append(f"{key}=false has no effect, since the storage keys ask for O_DIRECT.")
            own[key] = True
    return own, is_direct


def with_defaults(
    workload: Workload, given: Mapping[str, object], is_direct: bool, notes: list[str]
) -> Workload:
    """Give the readers the fork's behaviour in edition 3.0, except where a key says otherwise."""
    reader, defaults = workload.reader, dict[str, object]()
    if workload.mlperf.edition == "3.0":
        defaults["decode"] = workload.loader_key == "native_dali"
        has_queue = is_direct or _is_on_objects(workload) or workload.format_key == "parquet"
        has_queue = has_queue and workload.loader_key != "native_dali"
        defaults["queue_depth"] = _QUEUE_DEPTH if has_queue else 1
    chosen = {key: value for key, value in defaults.items() if key not in reader.model_fields_set}
    if most := keys.build(_Options, given, OPTIONS).max_outstanding:
        chosen["queue_depth"] = min(most, reader.model_copy(update=chosen).queue_depth)
    is_automatic = workload.mlperf.edition == "3.0" and reader.read_threads == 1 and workload.workflow.train
    if is_automatic and (readers := _automatic_readers(workload)) > 1:
        chosen["read_threads"] = readers
        notes.append(
            f"reader.read_threads=1 means a reader for each of a rank's cores in edition 3.0, so there are "
            f"{readers}. DLIO_MAX_AUTO_THREADS=1 keeps one."
        )
    _refuse_generator(workload, given)
    implied = {f"reader.{key}" for key in defaults if key not in reader.model_fields_set}
    implied |= {"reader.odirect", "checkpoint.odirect"} if is_direct and defaults else set()
    workload = workload.model_copy(update={"reader": reader.model_copy(update=chosen)})
    workload._implied = frozenset(implied)
    return workload


def _word(given: Mapping[str, object], key: str) -> str:
    return str(given.get(key)).strip().lower()


def _is_direct_fs(given: Mapping[str, object]) -> bool:
    """A plug-in of that name keeps it."""
    is_named = _word(given, "storage.storage_type") == "direct_fs"
    return is_named and "direct_fs" not in map(str.lower, installed("trainmark.stores"))


def _is_on_objects(workload: Workload) -> bool:
    with contextlib.suppress(UsageError):  # a wrong address is refused when the run begins
        return store_name(workload) in OBJECT_STORES
    return False


def _on_file_system(given: Mapping[str, object]) -> dict[str, object]:
    """The fork addresses such files as objects: the root is their bucket, and the data folder a prefix.

    So the folder may be empty, and a slash in front of it means nothing. Checkpoints ignore the root.
    """
    own: dict[str, object] = {key: _LOCAL_URL.sub("", str(given[key])) for key in _PATH_KEYS if key in given}
    if _word(given, "storage.storage_type") in (*FILE_SYSTEMS, "none"):
        return own
    own["storage.storage_type"] = BuiltInName("local_fs")
    root, folder = (str(own.get(key, "./")) for key in _PATH_KEYS[:2])
    is_url = "://" in str(given.get("dataset.data_folder"))
    if not folder or (
        folder[0] == "/" and root != "./" and not is_url and not Path(folder).is_relative_to(root)
    ):
        own["dataset.data_folder"] = folder.lstrip("/") or "."
    return own


def _refuse_unsupported(options: _Options, given: Mapping[str, object]) -> None:
    if options.simulate_io:
        raise UsageError(f"{OPTIONS}simulate_io is not supported; reader.data_loader=synthetic reads nothing")
    if options.coalesce_rgs > 1:
        raise UsageError(
            f"{OPTIONS}coalesce_rgs is not supported, since each row group is a request of its own; "
            "set it to 1, and raise dataset.parquet.row_group_size"
        )
    if keys.build(_Generating, given, "dataset.parquet.").partition_by:
        raise UsageError(
            "dataset.parquet.partition_by is not supported; set it to null, or read a partitioned data set "
            "that exists with dataset.train_files"
        )


def _refuse_generator(workload: Workload, given: Mapping[str, object]) -> None:
    """The fork passes no types to s3dlio, so other columns than float32 would have other sizes."""
    differs = any(each.dtype not in ("float32", "list") for each in workload.dataset.parquet.columns)
    is_asked = keys.build(_Generating, given, "dataset.parquet.").use_s3dlio_gen
    if is_asked and differs and workload.workflow.generate_data and _is_on_objects(workload):
        raise UsageError(
            "dataset.parquet.use_s3dlio_gen is not supported with other columns than float32, because "
            "s3dlio is not told their types; set it to false"
        )


def _notes_on_columns(columns: object) -> list[str]:
    stated = [each for each in columns if isinstance(each, Mapping)] if isinstance(columns, list) else []
    unknown = {_word(each, "dtype") for each in stated if "dtype" in each}.difference(COLUMN_TYPES)
    return [f"The column type {name} is unknown, and means a list of float32." for name in sorted(unknown)]


def _automatic_readers(workload: Workload) -> int:
    most = os.environ.get("DLIO_MAX_AUTO_THREADS", str(_MAX_AUTOMATIC_READERS)).strip()
    if not (most.isascii() and most.isdigit() and len(most) < 4):
        raise UsageError(f"DLIO_MAX_AUTO_THREADS={most[:80]}: must be a whole number under 1,000")
    launch = find_launch_env(os.environ)
    on_this_host = (launch and launch.local_size) or ceil_div(workload.ranks, workload.hosts)
    return min(int(most), (os.cpu_count() or 1) // on_this_host)
