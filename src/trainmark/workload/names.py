"""The aliases of DLIO's keys, and the keys that have no effect."""

from collections.abc import Collection, Mapping

from trainmark.core.errors import UsageError
from trainmark.core.keys import is_null
from trainmark.core.secrets import is_secret

OPTIONS = "storage.storage_options."

_RELEASE_2_SIZES = {
    "checkpoint.model_size": "model.model_size_bytes",
    "checkpoint.optimization_groups": "model.optimization_groups",
    "checkpoint.num_layers": "model.num_layers",
    "checkpoint.layer_parameters": "model.layer_parameters",
    "checkpoint.tensor_parallelism": "model.parallelism.tensor",
    "checkpoint.pipeline_parallelism": "model.parallelism.pipeline",
}
"""DLIO's release 2.0.0 describes the model under `checkpoint`."""
RENAMED = {
    "dataset.record_length": "dataset.record_length_bytes",
    "dataset.record_length_stdev": "dataset.record_length_bytes_stdev",
    "dataset.record_length_resize": "dataset.record_length_bytes_resize",
    "model.model_size": "model.model_size_bytes",
    **_RELEASE_2_SIZES,
    "model": "model.name",
    **{f"dataset.{key}": f"dataset.hdf5.{key}" for key in ("num_dset_per_record", "chunk_dims", "max_shape")},
    **{f"storage.{key}": OPTIONS + key for key in ("storage_library", "s3_force_path_style")},
    f"{OPTIONS}prefetch_window": "reader.queue_depth",
    f"{OPTIONS}columns": "reader.columns",
}
FORK_KEYS = (
    *("dataset.skip_listing", "dataset.listing_validation_interval", "dataset.total_disk_bytes"),
    *("dataset.data_gen_method", "logging.verbosity"),
    *(f"dataset.parquet.{key}" for key in ("read_mode", "partition_by", "use_s3dlio_gen")),
    *(OPTIONS + key for key in ("storage_library", "uri_scheme", "use_full_object_uri", "stagger_workers")),
    *(OPTIONS + key for key in ("prefetch_workers", "max_outstanding", "decode", "simulate_io")),
    *(OPTIONS + key for key in ("footer_cap", "footer_batch_size", "coalesce_rgs")),
)
"""The keys of the MLCommons fork of DLIO that editions.py translates, refuses, or drops as harmless."""
_AS_IN_DLIO = "as in DLIO"
WITHOUT_EFFECT = {
    "dataset.enable_chunking": f"{_AS_IN_DLIO}; dataset.hdf5.chunk_dims sets chunks",
    "dataset.chunk_size": f"{_AS_IN_DLIO}; dataset.hdf5.chunk_dims sets chunks",
    "dataset.record_element_bytes": f"{_AS_IN_DLIO}; dataset.record_element_type sets the width",
    "reader.file_access": _AS_IN_DLIO,
    "checkpoint.type": _AS_IN_DLIO,
    "workflow.debug": _AS_IN_DLIO,
    # The dlrm workload of DLIO 2.0.0 has these four, which DLIO never reads.
    "workflow.do_eval": _AS_IN_DLIO,
    "dataset.eval_num_samples_per_file": _AS_IN_DLIO,
    "train.total_eval_steps": _AS_IN_DLIO,
    "evaluation.steps_between_evals": _AS_IN_DLIO,
    "reader.data_loader_sampler": "since every loader shares one sampler",
    "output.log_file": "since only dlio_benchmark writes a log",
    **{
        f"checkpoint.ksm{key}": "since checkpoints are streamed"
        for key in ("", ".madv_mergeable_id", ".high_ram_trigger", ".low_ram_exit", ".await_time")
    },
}
CLASS_KEYS = (
    "reader.reader_classname",
    "reader.data_loader_classname",
    "checkpoint.checkpoint_mechanism_classname",
)


def current_name(key: str) -> str:
    return RENAMED.get(key, key.removeprefix("data_"))


def holds_secret(typed: str) -> bool:
    """Whether a key's value must be hidden. Any storage option must, unless it is known to be harmless."""
    key = current_name(plain_name(typed))
    return key not in FORK_KEYS and is_secret(key)


def current_names(values: Mapping[str, object]) -> dict[str, object]:
    """Replace the aliases in one layer of settings. If a key is set under two names, the later wins."""
    renamed: dict[str, object] = {}
    for typed, value in values.items():
        key = plain_name(typed)
        is_section = key == "model" and is_null(value)
        renamed[key if is_section else RENAMED.get(key, key)] = value
    return renamed


def plain_name(typed: str) -> str:
    key = typed.lstrip("+").removeprefix("workload.")
    return key.removeprefix("data_") if key.partition(".")[0] == "data_reader" else key


def without_class_keys(given: Mapping[str, object]) -> dict[str, object]:
    """Refuse a key that names one of DLIO's classes, and drop those that name none."""
    for key in CLASS_KEYS:
        if str(given.get(key)).lower() not in ("none", "null"):
            raise UsageError(
                f"{key} names a DLIO class, which cannot run here; set it to null, or add your format, store "
                "or loader as a plug-in (see 'Adding a format, a store or a loader' in docs/plugins.md)"
            )
    return {key: value for key, value in given.items() if key not in CLASS_KEYS}


def as_in_release_2(
    given: Mapping[str, object], typed: Collection[str], notes: list[str]
) -> dict[str, object]:
    """Give a model that is described in the keys of DLIO 2.0.0 the meaning that it has there.

    That release knows no transformer, so it writes only the layers and the optimizer groups that are listed.
    It also obeys `checkpoint.type`. `given` has the current names, and `typed` has the names as written.
    """
    stated = {key: value for key, value in given.items() if not is_null(value)}
    old = [key for key in map(plain_name, typed) if _RELEASE_2_SIZES.get(key) in stated]
    if not old or any(key.startswith(("model.type", "model.transformer.")) for key in stated):
        return dict(given)
    meant = dict(given)
    if stated.get("model.layer_parameters") and any(key != "checkpoint.model_size" for key in old):
        meant = {"model.num_layers": 1, "model.optimization_groups": [0]} | meant
        meant["model.optimization_groups"] = meant["model.optimization_groups"] or [0]
    elif "checkpoint.num_layers" in old:
        del meant["model.num_layers"]
        notes.append("checkpoint.num_layers has no effect without layer_parameters, as in DLIO 2.0.0.")
    split = [key for key in old if key.endswith("parallelism") and str(stated[_RELEASE_2_SIZES[key]]) != "1"]
    notes += [
        f"{key} divides the layers among the ranks, as in later versions of DLIO; 2.0.0 wrote them whole."
        for key in split
    ]
    if (writers := str(stated.get("checkpoint.type", "")).lower()) in ("all_ranks", "rank_zero"):
        del meant["checkpoint.type"]
        if writers == "all_ranks":  # under ZeRO every rank writes, and stage 3 takes no pipeline
            has_pipeline = str(stated.get("model.parallelism.pipeline", 1)) != "1"
            meant.setdefault("model.parallelism.zero_stage", 1 if has_pipeline else 3)
    return meant
