# The catalogue of accelerators. `catalogue=FILE` adds entries of the same form, or changes these.
#
# The 16-bit and 8-bit peaks, the bandwidths and the power are from the tables of Stas Bekman's Machine Learning
# Engineering (github.com/stas00/ml-engineering). The fp32 peaks, the PCIe cards' power, and the figures of the smaller
# and the PCIe A100s are those that NVIDIA and AMD publish. trainmark has measured none of them.
#
# Peaks are dense. The fp32 peak is without TF32, which torch leaves off for matrix products. `memory` is the total that
# the driver reports, which is below the advertised size for most GPUs. `link_bandwidth` is one way, to all the other GPUs
# of a host. `devices` has the names that torch.cuda.get_device_name gives.
#
# A floor is 75% of a value that was measured on healthy hardware, or of a pass mark where only that is published. The
# floor of copies between the host and a GPU is the published pass mark itself. `port_rate` is the line rate of the
# adapters that the floors `bus_bandwidth` and `link_bandwidth` assume.
#
# Only forecasts read the last three keys. `gemm_share` is the best bf16 product in Machine Learning Engineering as a share
# of the peak. `rack_gpus` is the number of GPUs that the links join, if they reach beyond a host. `mesh_peers` is the
# number of GPUs among which the links are divided, if no switch joins them.

a100-40gb:
  devices: [NVIDIA A100-SXM4-40GB, A100-SXM4-40GB]
  tflops: {fp32: 19.5, bf16: 312, fp16: 312}
  memory: 40960MiB
  memory_bandwidth: 1.555TB
  link_bandwidth: 300GB
  watts: 400
  gemm_share: 87%
  port_rate: 200Gb/s
  floors:
    gemm: {value: 203.25TFLOP/s, source: "75% of 271 TFLOP/s, the best bf16 product in Machine Learning Engineering"}
    host_to_device: {value: 21GB/s, source: "the pass mark of Azure's health checks"}
    host_bus_bandwidth: {value: 176.25GB/s, source: "75% of 235 GB/s, measured on 8 GPUs in Machine Learning Engineering"}
    link_bandwidth: {value: 135Gb/s, source: "75% of 180 Gb/s, the pass mark of Azure's health checks"}

a100-80gb:
  devices: [NVIDIA A100-SXM4-80GB, A100-SXM4-80GB, A100-SXM-80GB]
  tflops: {fp32: 19.5, bf16: 312, fp16: 312}
  memory: 81920MiB
  memory_bandwidth: 2.0TB
  link_bandwidth: 300GB
  watts: 400
  gemm_share: 87%
  port_rate: 200Gb/s
  floors:
    gemm: {value: 203.25TFLOP/s, source: "75% of 271 TFLOP/s, the best bf16 product in Machine Learning Engineering"}
    memory_bandwidth: {value: 1173GB/s, source: "75% of 1,564 GB/s, a measurement in DCGM's source"}
    host_to_device: {value: 21GB/s, source: "the pass mark of Azure's health checks"}
    host_bus_bandwidth: {value: 176.25GB/s, source: "75% of 235 GB/s, measured on 8 GPUs in Machine Learning Engineering"}
    link_bandwidth: {value: 135Gb/s, source: "75% of 180 Gb/s, the pass mark of Azure's health checks"}

a100-40gb-pcie:
  devices: [NVIDIA A100-PCIE-40GB, A100-PCIE-40GB]
  tflops: {fp32: 19.5, bf16: 312, fp16: 312}
  memory: 40960MiB
  memory_bandwidth: 1.555TB
  watts: 250

a100-80gb-pcie:
  devices: [NVIDIA A100 80GB PCIe]
  tflops: {fp32: 19.5, bf16: 312, fp16: 312}
  memory: 81920MiB
  memory_bandwidth: 1.935TB
  watts: 300

h100:
  devices: [NVIDIA H100 80GB HBM3]
  tflops: {fp32: 67, bf16: 989, fp16: 989, fp8: 1979}
  memory: 81559MiB
  memory_bandwidth: 3.35TB
  link_bandwidth: 450GB
  watts: 700
  gemm_share: 80%
  port_rate: 400Gb/s
  floors:
    gemm: {value: 596.25TFLOP/s, source: "75% of 795 TFLOP/s, the best bf16 product in Machine Learning Engineering"}
    memory_bandwidth: {value: 1905GB/s, source: "75% of 2,540 GB/s, a measurement in DCGM's source"}
    host_to_device: {value: 48GB/s, source: "the pass mark of Azure's health checks"}
    host_bus_bandwidth: {value: 360GB/s, source: "75% of 480 GB/s, which NCCL's maintainer gives for 8 GPUs"}
    bus_bandwidth: {value: 290.25GB/s, source: "75% of 387 GB/s, measured on 64 GPUs by CoreWeave"}
    link_bandwidth: {value: 285Gb/s, source: "75% of 380 Gb/s, the pass mark of Azure's health checks"}

h100-pcie:
  devices: [NVIDIA H100 PCIe]
  tflops: {fp32: 51, bf16: 756, fp16: 756, fp8: 1513}
  memory: 81559MiB
  memory_bandwidth: 2.0TB
  watts: 350

h200:
  devices: [NVIDIA H200]
  tflops: {fp32: 67, bf16: 989, fp16: 989, fp8: 1979}
  memory: 143771MiB
  memory_bandwidth: 4.8TB
  link_bandwidth: 450GB
  watts: 700
  gemm_share: 80%
  port_rate: 400Gb/s
  floors:
    gemm: {value: 596.25TFLOP/s, source: "75% of 795 TFLOP/s, the best bf16 product of an H100 in Machine Learning Engineering"}
    memory_bandwidth: {value: 2332.5GB/s, source: "75% of 3,110 GB/s, a measurement in DCGM's source"}
    host_to_device: {value: 48GB/s, source: "the pass mark of Azure's health checks"}
    host_bus_bandwidth: {value: 361.5GB/s, source: "75% of 482 GB/s, measured on 8 GPUs in Machine Learning Engineering"}
    bus_bandwidth: {value: 284.25GB/s, source: "75% of 379 GB/s, measured on 64 GPUs by Nebius"}
    link_bandwidth: {value: 270Gb/s, source: "75% of 360 Gb/s, the pass mark of Azure's health checks"}

b200:
  devices: [NVIDIA B200]
  tflops: {fp32: 75, bf16: 2250, fp16: 2250, fp8: 4500}
  memory: 183359MiB
  memory_bandwidth: 8.0TB
  link_bandwidth: 900GB
  watts: 1000
  gemm_share: 78%
  port_rate: 400Gb/s
  floors:
    gemm: {value: 1308.75TFLOP/s, source: "75% of 1,745 TFLOP/s, the best bf16 product in Machine Learning Engineering"}
    memory_bandwidth: {value: 4072.5GB/s, source: "75% of 5,430 GB/s, a measurement in DCGM's source"}
    host_bus_bandwidth: {value: 634.5GB/s, source: "75% of 846 GB/s, measured on 8 GPUs in Machine Learning Engineering"}
    bus_bandwidth: {value: 286.5GB/s, source: "75% of 382 GB/s, measured on 32 GPUs in Machine Learning Engineering"}

gb200:
  devices: [NVIDIA GB200]
  tflops: {fp32: 80, bf16: 2500, fp16: 2500, fp8: 5000}
  memory: 189471MiB
  memory_bandwidth: 8.0TB
  link_bandwidth: 900GB
  watts: 1200
  rack_gpus: 72

b300:
  devices: [NVIDIA B300 SXM6 AC, NVIDIA B300 SXM6 PC, NVIDIA B300]
  tflops: {fp32: 75, bf16: 2250, fp16: 2250, fp8: 4500}
  memory: 275040MiB
  memory_bandwidth: 8.0TB
  link_bandwidth: 900GB
  watts: 1000

gb300:
  devices: [NVIDIA GB300]
  tflops: {fp32: 80, bf16: 2500, fp16: 2500, fp8: 5000}
  memory: 284208MiB
  memory_bandwidth: 8.0TB
  link_bandwidth: 900GB
  watts: 1400
  rack_gpus: 72

mi300x:
  devices: [AMD Instinct MI300X, AMD Instinct MI300X VF, AMD Instinct MI300X HF, AMD Instinct MI300X OAM]
  tflops: {fp32: 163.4, bf16: 1307, fp16: 1307, fp8: 2610}
  memory: 196592MiB
  memory_bandwidth: 5.3TB
  link_bandwidth: 448GB
  watts: 750
  gemm_share: 51%
  mesh_peers: 7
  port_rate: 400Gb/s
  floors:
    gemm: {value: 501TFLOP/s, source: "75% of 668 TFLOP/s, the best bf16 product in Machine Learning Engineering"}
    memory_bandwidth: {value: 3132.75GB/s, source: "75% of 4,177 GB/s, the pass mark of AMD's acceptance guide"}
    host_to_device: {value: 48GB/s, source: "the pass mark of Azure's health checks"}
    host_bus_bandwidth: {value: 228GB/s, source: "75% of 304 GB/s, the pass mark of AMD's acceptance guide"}
    bus_bandwidth: {value: 228GB/s, source: "75% of 304 GB/s, the pass mark for 16 GPUs in AMD's acceptance guide"}
    link_bandwidth: {value: 292.5Gb/s, source: "75% of 390 Gb/s, the pass mark of Azure's health checks"}

mi355x:
  devices: [AMD Instinct MI355X, AMD Instinct MI355X VF, AMD Instinct MI355 OAM]
  tflops: {fp32: 157.3, bf16: 2500, fp16: 2500, fp8: 5000}
  memory: 294896MiB
  memory_bandwidth: 8.0TB
  link_bandwidth: 535.5GB
  watts: 1400
  mesh_peers: 7
