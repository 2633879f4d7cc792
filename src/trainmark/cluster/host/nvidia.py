"""The state of NVIDIA's GPUs, through NVML."""

import contextlib
import ctypes
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from trainmark.analysis.hardware import GpuState, PcieLink
from trainmark.cluster.host.gpu_queries import AbsentError, GpuReader, GpuSample, Queries, Refusal, one_line
from trainmark.cluster.host.nvml import SLOWDOWNS, temperature_c, throttle_reasons, torch_uuid

T = TypeVar("T")

_MAX_EVENTS = 32  # in one sample, so that a storm of events cannot hold up the other GPUs' samples


class Nvml:
    def __init__(self) -> None:
        try:
            import pynvml
        except ImportError:
            raise AbsentError("nvidia-ml-py is not installed") from None
        try:
            pynvml.nvmlInit()
        except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded) as error:
            raise AbsentError(one_line(error)) from None
        self._nvml = pynvml
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(pynvml.nvmlShutdown)

    def gpus(self) -> list[GpuReader]:
        return [_Gpu(self._nvml, index, self._cleanup) for index in range(self._nvml.nvmlDeviceGetCount())]

    def drivers(self) -> dict[str, str]:
        return {"nvidia": str(self._nvml.nvmlSystemGetDriverVersion())}

    def close(self) -> None:
        with contextlib.suppress(self._nvml.NVMLError):
            self._cleanup.close()


class _Gpu:
    def __init__(self, nvml: Any, index: int, cleanup: contextlib.ExitStack) -> None:
        self._nvml, self._cleanup = nvml, cleanup
        self.queries = Queries(f"gpu{index}", self._explain)
        self._handle = self.queries.ask(
            "the state", lambda: nvml.nvmlDeviceGetHandleByIndex(index), vital=True
        )

    def torch_uuids(self) -> tuple[str, ...]:
        return (torch_uuid(self._uuid),) if self._uuid else ()

    def state(self) -> GpuState:
        nvml, ask = self._nvml, self._ask
        if self._handle is None:
            return GpuState(self.queries.gpu, is_lost=self.queries.is_lost)
        pci = ask("the PCI address", nvml.nvmlDeviceGetPciInfo)
        ecc_modes = ask("the ECC counts", nvml.nvmlDeviceGetEccMode, vital=True)
        has_ecc = bool(ecc_modes[0]) if ecc_modes else None
        if has_ecc is False:
            self.queries.lack("the ECC counts", "ECC is switched off")
        corrected, uncorrected, uncorrected_sram = self._ecc_counts() if has_ecc else (None, None, None)
        pending, failed = ask("the remapped rows", self._repairs, vital=True) or (None, None)
        return GpuState(
            name=self.queries.gpu,
            model=ask("the name", nvml.nvmlDeviceGetName),
            uuid=self._uuid,
            torch_uuids=self.torch_uuids(),
            serial=ask("the serial number", nvml.nvmlDeviceGetSerial),
            vbios=ask("the VBIOS version", nvml.nvmlDeviceGetVbiosVersion),
            pci_address=f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0" if pci else None,
            corrected_errors=corrected,
            uncorrected_errors=uncorrected,
            uncorrected_sram_errors=uncorrected_sram,
            exceeds_sram_threshold=ask("the SRAM error status", self._exceeds_threshold) if has_ecc else None,
            repair_pending=pending,
            repair_failed=failed,
            pcie=PcieLink(
                *self._pcie_link(),
                max_width=ask("the PCIe link", nvml.nvmlDeviceGetMaxPcieLinkWidth) or None,
                max_generation=ask("the PCIe link", nvml.nvmlDeviceGetMaxPcieLinkGeneration) or None,
            ),
            pcie_replays=ask("the PCIe replays", nvml.nvmlDeviceGetPcieReplayCounter),
            active_links=ask("the NVLinks", self._active_links, vital=True),
            is_lost=self.queries.is_lost,  # last, since any call above may find that out
        )

    def sample(self) -> GpuSample:
        xids = self.queries.ask("the Xid events", self._new_xids)
        mask = self._ask("the throttle reasons", functools.partial(throttle_reasons, self._nvml), vital=True)
        return GpuSample(
            None if mask is None else [reason for bit, reason in SLOWDOWNS.items() if mask & bit],
            self._ask("the temperature", functools.partial(temperature_c, self._nvml)),
            *self._pcie_link(),
            xids=xids or [],
        )

    def _ask(self, what: str, call: Callable[..., T], *args: object, vital: bool = False) -> T | None:
        return self.queries.ask(what, lambda: call(self._handle, *args), vital=vital)

    def _explain(self, error: Exception) -> tuple[Refusal, str]:
        nvml, why = self._nvml, f'NVML answered "{one_line(error)}"'
        if isinstance(error, AttributeError):
            return "not_offered", "this version of nvidia-ml-py lacks the call"
        if isinstance(error, nvml.NVMLError_GpuIsLost | nvml.NVMLError_ResetRequired):
            return "lost", why
        absent = nvml.NVMLError_NotSupported, nvml.NVMLError_NoPermission, nvml.NVMLError_FunctionNotFound
        return "not_offered" if isinstance(error, absent) else "failed", why

    @functools.cached_property
    def _uuid(self) -> str | None:
        if self._handle is None:
            return None
        return self._ask("the UUID", self._nvml.nvmlDeviceGetUUID, vital=True)

    def _pcie_link(self) -> tuple[int | None, int | None]:
        width = self._ask("the PCIe link", self._nvml.nvmlDeviceGetCurrPcieLinkWidth, vital=True)
        generation = self._ask("the PCIe link", self._nvml.nvmlDeviceGetCurrPcieLinkGeneration, vital=True)
        return width or None, generation or None

    def _ecc_counts(self) -> tuple[int | None, int | None, int | None]:
        nvml, total = self._nvml, self._nvml.nvmlDeviceGetTotalEccErrors
        corrected = nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, nvml.NVML_VOLATILE_ECC
        uncorrected = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
        in_sram = *uncorrected, nvml.NVML_MEMORY_LOCATION_SRAM
        return (
            self._ask("the ECC counts", total, *corrected),
            self._ask("the ECC counts", total, *uncorrected, vital=True),
            self._ask("the SRAM errors", nvml.nvmlDeviceGetMemoryErrorCounter, *in_sram, vital=True),
        )

    def _exceeds_threshold(self, handle: object) -> bool:
        status = self._nvml.c_nvmlEccSramErrorStatus_v1_t()
        self._nvml.nvmlDeviceGetSramEccErrorStatus(handle, ctypes.pointer(status))
        return bool(status.bThresholdExceeded)

    def _repairs(self, handle: object) -> tuple[bool, bool | None]:
        """Return whether a repair is pending, and whether one failed. GPUs before Ampere retire pages."""
        nvml = self._nvml
        try:
            _, _, pending, failed = nvml.nvmlDeviceGetRemappedRows(handle)
        except (nvml.NVMLError_NotSupported, nvml.NVMLError_FunctionNotFound):
            return bool(nvml.nvmlDeviceGetRetiredPagesPendingStatus(handle)), None
        return bool(pending), bool(failed)

    def _active_links(self, handle: object) -> int | None:
        nvml = self._nvml
        with contextlib.suppress(nvml.NVMLError_NotSupported, nvml.NVMLError_FunctionNotFound):
            if nvml.nvmlDeviceGetMigMode(handle)[0]:
                self.queries.lack("the NVLinks", "MIG switches them off")
                return None
        active = 0
        for link in range(nvml.NVML_NVLINK_MAX_LINKS):
            # NVML gives either error for a link that the GPU does not have.
            with contextlib.suppress(nvml.NVMLError_NotSupported, nvml.NVMLError_InvalidArgument):
                active += nvml.nvmlDeviceGetNvLinkState(handle, link) == nvml.NVML_FEATURE_ENABLED
        return active

    @functools.cached_property
    def _events(self) -> object:
        """Each GPU has its own set of events, so that an event needs no matching to a handle."""
        return self._ask("the Xid events", self._subscribe)

    def _subscribe(self, handle: object) -> object:
        nvml = self._nvml
        events = nvml.nvmlEventSetCreate()
        self._cleanup.callback(nvml.nvmlEventSetFree, events)
        nvml.nvmlDeviceRegisterEvents(handle, nvml.nvmlEventTypeXidCriticalError, events)
        return events

    def _new_xids(self) -> list[int]:
        xids: list[int] = []
        while self._events is not None and len(xids) < _MAX_EVENTS:
            try:
                xids.append(int(self._nvml.nvmlEventSetWait_v2(self._events, 1).eventData))
            except self._nvml.NVMLError as error:
                if xids or isinstance(error, self._nvml.NVMLError_Timeout):
                    break
                raise
        return xids
