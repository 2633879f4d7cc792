"""The metrics of `hosts`. Their labels are `host` and `during`, which names the benchmark that ran."""

from trainmark.core.result import MetricDef

CPU_BUSY = MetricDef("host_cpu_busy", "fraction", "The mean busy share of all the host's CPUs", "CPUs busy")
MEMORY_USED = MetricDef("host_memory_used", "bytes", "The peak memory in use on the host", "Memory used")
RECEIVED = MetricDef(
    "host_receive_bandwidth",
    "bytes/s",
    "The mean receive rate of the host's busiest interface, without RDMA",
    "Received",
)
SENT = MetricDef(
    "host_send_bandwidth",
    "bytes/s",
    "The mean send rate of the host's busiest interface, without RDMA",
    "Sent",
)
GPU_UTILIZATION = MetricDef(
    "gpu_utilization", "fraction", "The lowest mean among the job's GPUs, while they work", "GPU utilization"
)
GPU_CLOCK = MetricDef("gpu_clock", "Hz", "The lowest mean among the job's GPUs, while they work")
GPU_TEMPERATURE = MetricDef("gpu_temperature", "C", "The highest temperature of any GPU", "GPU temperature")
GPU_THROTTLED = MetricDef(
    "gpu_throttled",
    "fraction",
    "The largest share of its working time that heat or its power supply slowed a GPU",
    "GPU throttled",
)
GPU_POWER_CAPPED = MetricDef(
    "gpu_power_capped",
    "fraction",
    "The largest share of its working time that a GPU was at its power cap, which is usual under load",
)
