"""How two runs differ in what they ran, and on what."""

import re
from collections.abc import Iterable, Iterator
from typing import Literal

from trainmark import all_settings
from trainmark.core import keys
from trainmark.core.result import Mount, Record, Result
from trainmark.core.units import format_bytes, format_number, name_all
from trainmark.declarations import Declarations

# These change no metric that `compare` judges in both runs. The device is compared as hardware, and the
# accelerator by its peak, where that sets the compute time.
_HARMLESS = (
    "timeout.",
    "targets.",
    "metric.",
    "skip.",
    "device.",
    "output.folder.",
    "io.output.folder.",
    "max_size.",
    "tolerance.",
    "accelerator.",
    "catalogue.",
    "from.",
    "kill_on_hang.",
    "profiler_steps.",
)
STORAGE_NAMES = tuple(
    f"the {holds} {fact}" for holds in ("data's", "checkpoints'") for fact in ("storage", "mount options")
)


class Difference(Record):
    kind: Literal["setting", "hardware", "software"]
    name: str
    baseline: str
    run: str


def differences(baseline: Result, run: Result) -> Iterator[Difference]:
    """A setting that only one run has belongs to another benchmark or version, and is left out."""
    before, after = _settings(baseline), _settings(run)
    tested = {key for each in Declarations(run).benchmarks.values() for key in each.under_test}
    for name in before:
        if name in after and before[name] != after[name]:
            yield Difference(
                kind="software" if name in tested else "setting",
                name=name,
                baseline=before[name],
                run=after[name],
            )
    for kind, facts in (("hardware", _hardware), ("software", _software)):
        before, after = facts(baseline), facts(run)
        for name in before | after:
            if (old := before.get(name, "none")) != (new := after.get(name, "none")):
                yield Difference(kind=kind, name=name, baseline=old, run=new)
    was, now = (
        {name for host in each.system.hosts for name in host.nccl_transports} for each in (baseline, run)
    )
    if was and now and was != now:
        yield Difference(kind="hardware", name="NCCL transport", baseline=_kinds(was), run=_kinds(now))

    yield from _storage(baseline, run)


def _storage(baseline: Result, run: Result) -> Iterator[Difference]:
    """Earlier releases did not record it. A local disk's name changes from host to host, and is left out."""

    def place(mount: Mount) -> str:
        is_remote = mount.source and (not mount.mount_point or re.match(r"//|[^/]*:", mount.source))
        return f"{mount.kind} from {mount.source}" if is_remote else mount.kind

    for holds, (name, of_options) in (("data", STORAGE_NAMES[:2]), ("checkpoints", STORAGE_NAMES[2:])):
        was, now = ([each for each in own.system.storage if each.holds == holds] for own in (baseline, run))
        if not (was and now):
            continue
        if (old := _kinds(map(place, was))) != (new := _kinds(map(place, now))):
            yield Difference(kind="hardware", name=name, baseline=old, run=new)
            continue
        before, after = ({option for each in own for option in each.tuning} for own in (was, now))
        if before != after:
            old, new = (",".join(sorted(each)) or "none" for each in (before, after))
            yield Difference(kind="software", name=of_options, baseline=old, run=new)


def _settings(result: Result) -> dict[str, str]:
    """A model's setting that an earlier release lacked was then as its default is now."""
    declarations = Declarations(result)
    stored = declarations.dotted(result.settings)
    if not declarations.standalone:
        defaults = all_settings.defaults(stored)
        stored |= {
            key: value
            for key, value in defaults.items()
            if key not in stored and all_settings.is_model_key(key) and not all_settings.model_of(key)
        }
        # These follow the launcher and the layout, even in a run that has no use for them.
        ran = [declarations.benchmarks[name] for name in result.benchmarks]
        for key in all_settings.fitted_keys():
            if not any(all_settings.is_read(key, each) for each in ran):
                stored.pop(key, None)
    shown = {key: keys.show(value) for key, value in stored.items() if not f"{key}.".startswith(_HARMLESS)}
    own, assumed = declarations.llm_settings, result.system.accelerator
    if own and assumed and declarations.is_emulated and own.step_time is None:
        shown["accelerator's peak"] = f"{format_number(assumed.flops.get(own.precision, 0) / 1e12)} TFLOP/s"
    return shown


def _hardware(result: Result) -> dict[str, str]:
    """The hosts' names are left out, since a scheduler changes them from night to night."""
    hosts = result.system.hosts
    return {
        "device": Declarations(result).device,
        "hosts": str(len(hosts)),
        "ranks on a host": _kinds(each.ranks for each in hosts),
        "CPU": _kinds(each.cpu for each in hosts),
        "cores": _kinds(each.cores for each in hosts),
        "memory": _kinds(each.memory_bytes and format_bytes(each.memory_bytes) for each in hosts),
        "GPU": _kinds(gpu.name for each in hosts for gpu in each.gpus),
        "shared GPUs": keys.show(result.system.shared_gpus),
        "interface": _kinds(each.interface for each in hosts),
    }


def _software(result: Result) -> dict[str, str]:
    system = result.system
    facts = {"backend": system.backend, "launcher": system.launcher or "none"}
    return (
        facts
        | {"platform": _kinds(each.platform for each in system.hosts)}
        | system.versions
        | system.environment
    )


def _kinds(values: Iterable[object]) -> str:
    return name_all(sorted({keys.show(each) for each in values}) or ["none"])
