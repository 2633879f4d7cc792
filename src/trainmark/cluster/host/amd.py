"""The state of AMD's GPUs, through `amdsmi`, which comes with ROCm."""

import importlib
import uuid
from typing import Any

from trainmark.analysis.hardware import GpuState, PcieLink, pcie_generation
from trainmark.cluster.host.gpu_queries import AbsentError, GpuReader, GpuSample, Queries, Refusal, one_line

# AMDSMI_STATUS_NOT_SUPPORTED, _NOT_YET_IMPLEMENTED and _NO_PERM, which the package does not export.
_NOT_OFFERED = (2, 3, 10)
_DRIVER_NOT_LOADED = 34
# Each is the percentage of 100 ms for which a limit held the clocks down. The power cap is `per_ppt_pwr`.
_SLOWDOWNS = {
    "per_prochot_thrm": "PROCHOT",
    "per_socket_thrm": "socket thermal limit",
    "per_vr_thrm": "voltage regulator thermal limit",
    "per_hbm_thrm": "HBM thermal limit",
}
_MIN_PERCENT = 10


class AmdSmi:
    def __init__(self) -> None:
        try:
            self._smi = importlib.import_module("amdsmi")
        except ImportError:
            raise AbsentError("it is not installed") from None
        try:
            self._smi.amdsmi_init()
        except self._smi.AmdSmiLibraryException as error:
            if error.err_code == _DRIVER_NOT_LOADED:
                raise AbsentError("the driver is not loaded") from None
            raise
        self._handles = self._smi.amdsmi_get_processor_handles()

    def gpus(self) -> list[GpuReader]:
        return [_Gpu(self._smi, index, handle) for index, handle in enumerate(self._handles)]

    def drivers(self) -> dict[str, str]:
        version = _text(self._smi.amdsmi_get_gpu_driver_info(self._handles[0]), "driver_version")
        return {"amdgpu": version} if version else {}

    def close(self) -> None:
        """Leave the library open. It does not count its users, and torch is one of them."""


class _Gpu:
    def __init__(self, smi: Any, index: int, handle: object) -> None:
        self._smi, self._handle = smi, handle
        self.queries = Queries(f"gpu{index}", _explain)

    def torch_uuids(self) -> tuple[str, ...]:
        """HIP's UUID is the text of the GPU's 64-bit id in hexadecimal, and torch prints those 16 bytes."""
        ids = [_text(self._ask("the name", "amdsmi_get_gpu_asic_info"), "asic_serial")]
        if hasattr(self._smi, "amdsmi_get_gpu_enumeration_info"):
            ids.append(_text(self._ask("HIP's UUID", "amdsmi_get_gpu_enumeration_info"), "hip_uuid"))
        digits = [each.lower().removeprefix("gpu-").removeprefix("0x").zfill(16) for each in ids if each]
        uuids = [str(uuid.UUID(bytes=each.encode())) for each in digits if len(each.encode()) == 16]
        return tuple(filter(None, [*uuids, self._ask("the UUID", "amdsmi_get_gpu_device_uuid")]))

    def state(self) -> GpuState:
        ask = self._ask
        # The total is 0, and no error, when no block of the GPU counts its errors.
        ecc_blocks = ask("the ECC counts", "amdsmi_get_gpu_ecc_enabled", vital=True)
        if ecc_blocks == 0:
            self.queries.lack("the ECC counts", "ECC is switched off")
        counts = ask("the ECC counts", "amdsmi_get_gpu_total_ecc_count", vital=True) if ecc_blocks else None
        pending, failed = self.queries.ask("the retired pages", self._repairs, vital=True) or (None, None)
        pcie, replays = self._pcie()
        return GpuState(
            name=self.queries.gpu,
            vendor="amd",
            model=_text(ask("the name", "amdsmi_get_gpu_asic_info"), "market_name"),
            uuid=ask("the UUID", "amdsmi_get_gpu_device_uuid"),
            torch_uuids=self.torch_uuids(),
            serial=_text(ask("the serial number", "amdsmi_get_gpu_board_info"), "product_serial"),
            vbios=_text(ask("the VBIOS version", "amdsmi_get_gpu_vbios_info"), "version"),
            pci_address=ask("the PCI address", "amdsmi_get_gpu_device_bdf"),
            corrected_errors=_number(counts, "correctable_count"),
            uncorrected_errors=_number(counts, "uncorrectable_count"),
            repair_pending=pending,
            repair_failed=failed,
            pcie=pcie,
            pcie_replays=replays,
            active_links=self._active_links(),
        )

    def sample(self) -> GpuSample:
        status = self._ask("the throttle reasons", "amdsmi_get_violation_status", vital=True)
        percents = {reason: _number(status, key) for key, reason in _SLOWDOWNS.items()}
        slowdowns = None
        if any(percent is not None for percent in percents.values()):
            slowdowns = [reason for reason, percent in percents.items() if (percent or 0) >= _MIN_PERCENT]
        else:
            self.queries.lack("the throttle reasons", "amdsmi has no value for them")
        sensor = self._smi.AmdSmiTemperatureType.HOTSPOT, self._smi.AmdSmiTemperatureMetric.CURRENT
        temperature_c = self._ask("the temperature", "amdsmi_get_temp_metric", *sensor)
        pcie, _ = self._pcie()
        return GpuSample(slowdowns, temperature_c, pcie.width, pcie.generation)

    def _ask(self, what: str, function: str, *args: object, vital: bool = False) -> Any:
        return self.queries.ask(what, lambda: getattr(self._smi, function)(self._handle, *args), vital=vital)

    def _repairs(self) -> tuple[bool, bool]:
        statuses = [page["status"] for page in self._smi.amdsmi_get_gpu_bad_page_info(self._handle)]
        known = self._smi.AmdSmiMemoryPageStatus
        return known.PENDING in statuses, known.UNRESERVABLE in statuses

    def _pcie(self) -> tuple[PcieLink, int | None]:
        """Return the link and its count of replays. amdsmi gives speeds in MT/s."""
        info = self._ask("the PCIe link", "amdsmi_get_pcie_info", vital=True) or {}
        limits, now = info.get("pcie_static"), info.get("pcie_metric")
        link = PcieLink(
            width=_number(now, "pcie_width") or None,
            generation=pcie_generation((_number(now, "pcie_speed") or 0) * 1e6),
            max_width=_number(limits, "max_pcie_width") or None,
            max_generation=pcie_generation((_number(limits, "max_pcie_speed") or 0) * 1e6),
        )
        if not (link.width and link.generation):
            self.queries.lack("the PCIe link", "amdsmi has no value for it")
        return link, _number(now, "pcie_replay_count")

    def _active_links(self) -> int | None:
        """A link's status is `U` for up, `D` for down, `X` for disabled, or `N/A`."""
        found = self._ask("the XGMI links", "amdsmi_get_gpu_xgmi_link_status", vital=True) or {}
        statuses = list(found.get("status", ()))
        if {"U", "D", "X"}.isdisjoint(statuses):
            self.queries.lack("the XGMI links", "amdsmi has no value for them")
            return None
        return statuses.count("U")


def _explain(error: Exception) -> tuple[Refusal, str]:
    if isinstance(error, AttributeError):
        return "not_offered", "this version of amdsmi lacks the call"
    refusal: Refusal = "not_offered" if getattr(error, "err_code", None) in _NOT_OFFERED else "failed"
    return refusal, f'amdsmi answered "{getattr(error, "err_info", None) or one_line(error)}"'


def _number(fields: Any, key: str) -> int | None:
    """amdsmi puts `N/A` in place of a value that it lacks."""
    value = (fields or {}).get(key)
    return value if isinstance(value, int) else None


def _text(fields: Any, key: str) -> str | None:
    value = (fields or {}).get(key)
    return str(value) if value and value != "N/A" else None
