# torchtitan's H100s have other memory and a lower power limit than the catalogue's.
h100-hbm2e:
  tflops: {bf16: 989, fp8: 1979}
  memory: 96GB
  memory_bandwidth: 2.4TB
  link_bandwidth: 450GB
  watts: 500
  gemm_share: 80%
