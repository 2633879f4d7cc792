"""The aliases of DLIO's keys, and the keys that have no effect."""

from collections.abc import Mapping

from trainmark.core.errors import UsageError

RENAMED = {
    "dataset.record_length": "dataset.record_length_bytes",
    "dataset.record_length_stdev": "dataset.record_length_bytes_stdev",
    "dataset.record_length_resize": "dataset.record_length_bytes_resize",
    "model.model_size": "model.model_size_bytes",
    "checkpoint.model_size": "model.model_size_bytes",
    "model": "model.name",
    **{f"dataset.{key}": f"dataset.hdf5.{key}" for key in ("num_dset_per_record", "chunk_dims", "max_shape")},
}
_AS_IN_DLIO = "as in DLIO"
WITHOUT_EFFECT = {
    "dataset.enable_chunking": f"{_AS_IN_DLIO}; dataset.hdf5.chunk_dims sets chunks",
    "dataset.chunk_size": f"{_AS_IN_DLIO}; dataset.hdf5.chunk_dims sets chunks",
    "dataset.record_element_bytes": f"{_AS_IN_DLIO}; dataset.record_element_type sets the width",
    "reader.file_access": _AS_IN_DLIO,
    "checkpoint.type": _AS_IN_DLIO,
    "workflow.debug": _AS_IN_DLIO,
    "reader.data_loader_sampler": "since every loader shares one sampler",
    "output.log_file": "since only dlio_benchmark writes a log",
    **{
        f"checkpoint.ksm{key}": "since checkpoints are streamed"
        for key in ("", ".madv_mergeable_id", ".high_ram_trigger", ".low_ram_exit", ".await_time")
    },
}
_CLASS_KEYS = (
    "reader.reader_classname",
    "reader.data_loader_classname",
    "checkpoint.checkpoint_mechanism_classname",
)


def current_name(key: str) -> str:
    return RENAMED.get(key, key.removeprefix("data_"))


def current_names(values: Mapping[str, object]) -> dict[str, object]:
    """Replace the aliases in one layer of settings. If a key is set under two names, the later wins."""
    renamed: dict[str, object] = {}
    for typed, value in values.items():
        key = typed.lstrip("+").removeprefix("workload.")
        key = key.removeprefix("data_") if key.partition(".")[0] == "data_reader" else key
        if key in _CLASS_KEYS:
            if str(value).lower() in ("none", "null"):
                continue
            raise UsageError(
                f"{key} names a DLIO class, which cannot run here; add your format, store or loader as a "
                "plug-in (see 'Adding a format, a store or a loader' in docs/plugins.md)"
            )
        renamed[key if value is None else RENAMED.get(key, key)] = value
    return renamed
