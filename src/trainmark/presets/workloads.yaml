# The workloads that DLIO and MLPerf Storage publish, restated under their names.
# An entry whose name begins with an underscore is only a part of others.
# Each sets the keys that the published one does, also to a default: dlio_benchmark's overrides depend on that.

_training: &training {workflow.generate_data: false, workflow.train: true}
_pytorch: &pytorch {<<: *training, framework: pytorch, reader.data_loader: pytorch}
_tfrecord: &tfrecord {framework: tensorflow, dataset.format: tfrecord}
_tensorflow: &tensorflow {<<: [*training, *tfrecord], reader.data_loader: tensorflow}

default:
  <<: *pytorch
  model.name: default
  workflow.evaluation: true
  workflow.profiling: false
  dataset.data_folder: data/default
  dataset.format: npz
  dataset.num_files_train: 64
  dataset.num_files_eval: 8
  dataset.num_subfolders_train: 2
  dataset.num_subfolders_eval: 2
  dataset.num_samples_per_file: 1
  dataset.record_length_bytes: 4KiB
  reader.batch_size: 4
  reader.batch_size_eval: 1
  train.epochs: 10
  train.computation_time: 1s
  evaluation.eval_time: 500ms
  evaluation.epochs_between_evals: 1
  profiling.profiler: iostat

_generation: &generation {workflow.generate_data: true, workflow.train: false, workflow.checkpoint: false}
_shuffled: &shuffled {reader.file_shuffle: seed, reader.sample_shuffle: seed}

_unet3d_data: &unet3d_data
  model.name: unet3d
  model.type: cnn
  model.model_size: 499153191
  framework: pytorch
  dataset.data_folder: data/unet3d/
  dataset.format: npz
  dataset.num_files_train: 168
  dataset.num_samples_per_file: 1
  dataset.record_length_bytes: 146600628
  dataset.record_length_bytes_stdev: 68341808
  dataset.record_length_bytes_resize: 2MiB
_unet3d: &unet3d
  <<: [*unet3d_data, *pytorch, *shuffled]
  workflow.checkpoint: true
  reader.batch_size: 7
  reader.read_threads: 4
  train.epochs: 5
  checkpoint.checkpoint_folder: checkpoints/unet3d
  checkpoint.checkpoint_after_epoch: 5
  checkpoint.epochs_between_checkpoints: 2
_unet3d_s3: &unet3d_s3
  workflow.generate_data: true
  workflow.checkpoint: false
  storage.storage_type: s3
  storage.storage_root: s3pytorchconnector
  storage.storage_options.endpoint_url: http://localhost:9020
  storage.storage_options.access_key_id:
  storage.storage_options.secret_access_key:
  storage.storage_options.region: us-east-1
  storage.storage_options.s3_force_path_style: false
  storage.storage_options.s3_max_attempts: 5
  dataset.data_folder: s3://s3pytorchconnector
  dataset.record_length_bytes_stdev: 0
unet3d_datagen: {<<: [*unet3d_data, *generation]}
unet3d_v100: &unet3d_v100 {<<: *unet3d, train.computation_time: 1.3604, reader.batch_size: 4}
unet3d_a100: &unet3d_a100 {<<: *unet3d, train.computation_time: 0.636, metric.au: 90%}
unet3d_h100: &unet3d_h100 {<<: *unet3d, train.computation_time: 0.323, metric.au: 90%}
unet3d_v100_s3: {<<: [*unet3d_s3, *unet3d_v100], dataset.format: npy}
unet3d_a100_s3: {<<: [*unet3d_s3, *unet3d_a100]}
unet3d_h100_s3: {<<: [*unet3d_s3, *unet3d_h100], train.epochs: 7}

_resnet50_data: &resnet50_data
  <<: *tfrecord
  model.name: resnet50
  model.type: cnn
  dataset.data_folder: data/resnet50
  dataset.num_files_train: 1024
  dataset.num_samples_per_file: 1251
  dataset.record_length_bytes: 114660.07
  dataset.record_length_bytes_resize: 150528
_resnet50: &resnet50
  <<: [*resnet50_data, *tensorflow]
  reader.batch_size: 400
  reader.read_threads: 8
  reader.computation_threads: 8
resnet50_datagen: {<<: [*resnet50_data, *generation]}
resnet50_v100:
  <<: *resnet50
  train.computation_time: 0.195
  train.epochs: 5
  reader.batch_size: 64
  reader.batch_size_eval: 128
  reader.dont_use_mmap: true
_resnet50_mlperf: &resnet50_mlperf {<<: *resnet50, train.epochs: 5, metric.au: 90%}
resnet50_a100: {<<: *resnet50_mlperf, train.computation_time: 0.435, reader.dont_use_mmap: true}
resnet50_h100: {<<: *resnet50_mlperf, train.computation_time: 0.224}
resnet50_tf: {<<: *resnet50, train.computation_time: 0.098, reader.batch_size: 64}

_cosmoflow_data: &cosmoflow_data
  <<: *tfrecord
  model.name: cosmoflow
  dataset.data_folder: data/cosmoflow
  dataset.num_files_train: 524288
  dataset.num_samples_per_file: 1
  dataset.record_length_bytes: 2828486
  dataset.record_length_bytes_stdev: 71311
_cosmoflow: &cosmoflow {<<: [*cosmoflow_data, *tensorflow], reader.batch_size: 1, reader.read_threads: 4, train.epochs: 5}
_cosmoflow_mlperf: &cosmoflow_mlperf {<<: [*cosmoflow, *shuffled], reader.shuffle_size: 2, metric.au: 70%}
cosmoflow_datagen: {<<: [*cosmoflow_data, *generation]}
cosmoflow_v100: {<<: *cosmoflow, train.computation_time: 9.36ms, model.type: cnn}
cosmoflow_a100: {<<: *cosmoflow_mlperf, train.computation_time: 5.51ms}
cosmoflow_h100: {<<: *cosmoflow_mlperf, train.computation_time: 3.5ms}

bert_v100:
  <<: [*tensorflow, *shuffled]
  model.name: bert
  model.model_size_bytes: 4034713312
  workflow.checkpoint: true
  workflow.debug:
  dataset.data_folder: data/bert
  dataset.file_prefix: part
  dataset.num_files_train: 500
  dataset.num_samples_per_file: 313532
  dataset.record_length_bytes: 2500
  reader.batch_size: 48
  reader.read_threads: 1
  reader.computation_threads: 1
  reader.transfer_size: 256KiB
  train.computation_time: 0.968
  train.total_training_steps: 1000
  train.seed_change_epoch: false
  checkpoint.checkpoint_folder: checkpoints/bert
  checkpoint.steps_between_checkpoints: 250

dlrm:
  <<: *pytorch
  model.name: dlrm
  dataset.data_folder: data/dlrm
  dataset.format: indexed_binary
  dataset.num_files_train: 1
  dataset.num_files_eval: 1
  dataset.num_samples_per_file: 1024
  dataset.record_length_bytes: 640MiB
  reader.batch_size: 1
  reader.sample_shuffle: random
  train.epochs: 1
  train.computation_time: 0.064296

megatron_deepspeed_LLNL:
  <<: [*pytorch, *shuffled]
  model.name: megatron_deepspeed
  model.type: megatron_deepspeed
  model.model_size: 30102
  model.num_layers: 40
  model.layer_parameters: [52583936, 209715200]
  model.optimization_groups: [1009254400, 865075200, 793600]
  model.parallelism.tensor: 4
  model.parallelism.pipeline: 8
  model.parallelism.zero_stage: 1
  workflow.checkpoint: true
  dataset.data_folder: dataset/megatron-deepspeed/
  dataset.format: mmap_indexed_binary
  dataset.num_files_train: 1
  dataset.num_samples_per_file: 277203535
  dataset.record_length_bytes: 2KiB
  reader.batch_size: 16
  reader.read_threads: 1
  train.epochs: 3
  train.computation_time: 2.44
  train.total_training_steps: 1000
  checkpoint.checkpoint_folder: checkpoints/megatron-deepspeed
  checkpoint.steps_between_checkpoints: 1000
  checkpoint.type:

_llama: &llama
  model.type: transformer
  model.model_datatype: fp16
  model.optimizer_datatype: fp32
  model.parallelism.tensor: 1
  model.parallelism.pipeline: 1
  model.parallelism.zero_stage: 1
  model.transformer.vocab_size: 128256
  model.transformer.num_attention_heads: 32
  model.transformer.num_kv_heads: 8
  framework: pytorch
  workflow.generate_data: false
  workflow.train: false
  workflow.checkpoint: true
  checkpoint.checkpoint_folder: checkpoints/${model.name}
  checkpoint.num_checkpoints_write: 10
  checkpoint.num_checkpoints_read: 10
  checkpoint.time_between_checkpoints: 5s
  checkpoint.fsync: true
llama_7b: &llama_7b
  <<: *llama
  model.name: llama_7b
  model.num_layers: 32
  model.transformer.hidden_size: 4096
  model.transformer.ffn_hidden_size: 11008
  model.transformer.num_kv_heads: 32
  model.transformer.vocab_size: 32000
llama_7b_zero3: {<<: *llama_7b, model.name: llama_7b_zero3, model.parallelism.zero_stage: 3}
llama_8b_zero3: &llama_8b
  <<: *llama
  model.name: llama_8b_zero3
  model.num_layers: 32
  model.transformer.hidden_size: 4096
  model.transformer.ffn_hidden_size: 14336
  model.parallelism.zero_stage: 3
llama3_8b: {<<: *llama_8b, model.name: llama_8b}
llama_70b: &llama_70b
  <<: *llama
  model.name: llama_70b
  model.num_layers: 80
  model.transformer.hidden_size: 8192
  model.transformer.ffn_hidden_size: 28672
  model.transformer.num_attention_heads: 128
  model.parallelism.tensor: 8
  model.parallelism.pipeline: 4
llama_70b_zero3: &llama_70b_zero3 {<<: *llama_70b, model.parallelism.pipeline: 1, model.parallelism.zero_stage: 3}
llama3_70b: *llama_70b_zero3
llama_405b: &llama_405b
  <<: *llama_70b
  model.name: llama_405b
  model.num_layers: 126
  model.transformer.hidden_size: 16384
  model.transformer.ffn_hidden_size: 53248
  model.parallelism.pipeline: 32
llama3_405b: *llama_405b
llama3_1t: &llama_1t
  <<: *llama_70b
  model.name: llama_1t
  model.num_layers: 128
  model.transformer.hidden_size: 25872
  model.transformer.ffn_hidden_size: 98304
  model.transformer.num_attention_heads: 192
  model.transformer.num_kv_heads: 32
  model.parallelism.pipeline: 64
llama_1t:
  <<: *llama_1t
  model.name: llama_405b
  workflow.generate_data: true
  workflow.train: true
  checkpoint.checkpoint_folder: checkpoints/llama_1t

# MLPerf Storage v3.0. These names imply that edition, as they do for files (see workload/editions.py).
_v3: &v3 {<<: *pytorch, workflow.checkpoint: false, reader.file_shuffle: seed}
unet3d_b200:
  <<: [*v3, *unet3d]
  dataset.num_files_train: 7200
  train.computation_time: 0.162
  metric.au: 90%

_retinanet_data: &retinanet_data
  model.name: retinanet
  model.type: cnn
  framework: pytorch
  dataset.data_folder: data/retinanet/
  dataset.format: jpeg
  dataset.num_files_train: 1170301
  dataset.num_samples_per_file: 1
  dataset.record_length_bytes: 322957
_retinanet: &retinanet {<<: [*retinanet_data, *v3, *shuffled], reader.read_threads: 8, train.epochs: 8, metric.au: 85%}
retinanet_datagen: {<<: [*retinanet_data, *generation]}
retinanet_b200: {<<: *retinanet, reader.batch_size: 24, train.computation_time: 0.04755}
retinanet_mi355: {<<: *retinanet, reader.batch_size: 36, train.computation_time: 0.071325}

_parquet: &parquet {framework: pytorch, dataset.format: parquet, dataset.compression: none}
_flux_data: &flux_data
  <<: *parquet
  model.name: flux
  dataset.data_folder: data/flux/
  dataset.num_files_train: 4296
  dataset.num_samples_per_file: 288
  dataset.record_length: 2164832
  dataset.parquet.columns:
    - {name: t5_encodings, dtype: float32, size: 524328}
    - {name: clip_encodings, dtype: float32, size: 409}
    - {name: mean, dtype: float32, size: 8232}
    - {name: logvar, dtype: float32, size: 8232}
    - {name: timestamp, dtype: float32, size: 7}
_flux: &flux {<<: [*flux_data, *v3], reader.read_threads: 8, train.epochs: 1, metric.au: 90%}
flux_datagen: {<<: [*flux_data, *generation]}
flux_b200: {<<: *flux, reader.batch_size: 48, train.computation_time: 1.35}
flux_mi355: {<<: *flux, reader.batch_size: 72, train.computation_time: 2.025}

_dlrm_data: &dlrm_data
  <<: *parquet
  model.name: dlrm
  dataset.data_folder: data/dlrm/
  dataset.num_files_train: 1024
  dataset.num_samples_per_file: 4718592
  dataset.record_length_bytes: 761
  dataset.parquet.read_mode: row_group
  dataset.parquet.columns: [
    {name: feature_000, dtype: float16}, {name: feature_001, dtype: float16}, {name: feature_002, dtype: float64},
    {name: feature_003, dtype: float64}, {name: feature_004, dtype: float32}, {name: feature_005, dtype: float16},
    {name: feature_006, dtype: float32}, {name: feature_007, dtype: int8}, {name: feature_008, dtype: float16},
    {name: feature_009, dtype: int8}, {name: feature_010, dtype: float32}, {name: feature_011, dtype: float32},
    {name: feature_012, dtype: float64}, {name: feature_013, dtype: float32}, {name: feature_014, dtype: int8},
    {name: feature_015, dtype: float16}, {name: feature_016, dtype: float32}, {name: feature_017, dtype: float32},
    {name: feature_018, dtype: float32}, {name: feature_019, dtype: float16}, {name: feature_020, dtype: float64},
    {name: feature_021, dtype: float64}, {name: feature_022, dtype: float64}, {name: feature_023, dtype: float64},
    {name: feature_024, dtype: float16}, {name: feature_025, dtype: float32}, {name: feature_026, dtype: float32},
    {name: feature_027, dtype: float16}, {name: feature_028, dtype: float16}, {name: feature_029, dtype: float32},
    {name: feature_030, dtype: float64}, {name: feature_031, dtype: float32}, {name: feature_032, dtype: float64},
    {name: feature_033, dtype: float32}, {name: feature_034, dtype: float16}, {name: feature_035, dtype: float16},
    {name: feature_036, dtype: float64}, {name: feature_037, dtype: int8}, {name: feature_038, dtype: int8},
    {name: feature_039, dtype: int8}, {name: feature_040, dtype: float16}, {name: feature_041, dtype: float32},
    {name: feature_042, dtype: float16}, {name: feature_043, dtype: float32}, {name: feature_044, dtype: float64},
    {name: feature_045, dtype: int8}, {name: feature_046, dtype: float64}, {name: feature_047, dtype: float64},
    {name: feature_048, dtype: float64}, {name: feature_049, dtype: float32}, {name: feature_050, dtype: float32},
    {name: feature_051, dtype: int8}, {name: feature_052, dtype: int8}, {name: feature_053, dtype: float32},
    {name: feature_054, dtype: float32}, {name: feature_055, dtype: float32}, {name: feature_056, dtype: int8},
    {name: feature_057, dtype: float32}, {name: feature_058, dtype: float16}, {name: feature_059, dtype: float32},
    {name: feature_060, dtype: float64}, {name: feature_061, dtype: float16}, {name: feature_062, dtype: float64},
    {name: feature_063, dtype: int8}, {name: feature_064, dtype: float32}, {name: feature_065, dtype: float16},
    {name: feature_066, dtype: int8}, {name: feature_067, dtype: float32}, {name: feature_068, dtype: float16},
    {name: feature_069, dtype: float32}, {name: feature_070, dtype: float16}, {name: feature_071, dtype: float32},
    {name: feature_072, dtype: float16}, {name: feature_073, dtype: float32}, {name: feature_074, dtype: float32},
    {name: feature_075, dtype: float64}, {name: feature_076, dtype: float16}, {name: feature_077, dtype: int8},
    {name: feature_078, dtype: float32}, {name: feature_079, dtype: float64}, {name: feature_080, dtype: int8},
    {name: feature_081, dtype: int8}, {name: feature_082, dtype: float32}, {name: feature_083, dtype: float32},
    {name: feature_084, dtype: float16}, {name: feature_085, dtype: int8}, {name: feature_086, dtype: float16},
    {name: feature_087, dtype: int8}, {name: feature_088, dtype: float32}, {name: feature_089, dtype: int8},
    {name: feature_090, dtype: float32}, {name: feature_091, dtype: float32}, {name: feature_092, dtype: float16},
    {name: feature_093, dtype: float32}, {name: feature_094, dtype: float64}, {name: feature_095, dtype: float64},
    {name: feature_096, dtype: float32}, {name: feature_097, dtype: float16}, {name: feature_098, dtype: int8},
    {name: feature_099, dtype: float16}, {name: feature_100, dtype: float16}, {name: feature_101, dtype: float64},
    {name: feature_102, dtype: float16}, {name: feature_103, dtype: float32}, {name: feature_104, dtype: float64},
    {name: feature_105, dtype: float16}, {name: feature_106, dtype: float16}, {name: feature_107, dtype: float32},
    {name: feature_108, dtype: float64}, {name: feature_109, dtype: float32}, {name: feature_110, dtype: float64},
    {name: feature_111, dtype: float64}, {name: feature_112, dtype: int8}, {name: feature_113, dtype: float16},
    {name: feature_114, dtype: float16}, {name: feature_115, dtype: int8}, {name: feature_116, dtype: int8},
    {name: feature_117, dtype: float64}, {name: feature_118, dtype: float32}, {name: feature_119, dtype: int8},
    {name: feature_120, dtype: float16}, {name: feature_121, dtype: float16}, {name: feature_122, dtype: int8},
    {name: feature_123, dtype: int8}, {name: feature_124, dtype: int8}, {name: feature_125, dtype: float16},
    {name: feature_126, dtype: int8}, {name: feature_127, dtype: int8}, {name: feature_128, dtype: float32},
    {name: feature_129, dtype: int8}, {name: feature_130, dtype: float16}, {name: feature_131, dtype: float32},
    {name: feature_132, dtype: float64}, {name: feature_133, dtype: float16}, {name: feature_134, dtype: float16},
    {name: feature_135, dtype: float64}, {name: feature_136, dtype: float16}, {name: feature_137, dtype: float32},
    {name: feature_138, dtype: float64}, {name: feature_139, dtype: float64}, {name: feature_140, dtype: float16},
    {name: feature_141, dtype: float32}, {name: feature_142, dtype: int8}, {name: feature_143, dtype: int8},
    {name: feature_144, dtype: float64}, {name: feature_145, dtype: float32}, {name: feature_146, dtype: float64},
    {name: feature_147, dtype: float32}, {name: feature_148, dtype: float64}, {name: feature_149, dtype: float64},
    {name: feature_150, dtype: int8}, {name: feature_151, dtype: int8}, {name: feature_152, dtype: int8},
    {name: feature_153, dtype: float64}, {name: feature_154, dtype: float64}, {name: feature_155, dtype: float32},
    {name: feature_156, dtype: float32}, {name: feature_157, dtype: int8}, {name: feature_158, dtype: float32},
    {name: feature_159, dtype: float16}, {name: feature_160, dtype: float32}, {name: feature_161, dtype: float16},
    {name: feature_162, dtype: float32}, {name: feature_163, dtype: float16}, {name: feature_164, dtype: float64},
    {name: feature_165, dtype: float16}, {name: feature_166, dtype: float64}, {name: feature_167, dtype: float16},
    {name: feature_168, dtype: float32}, {name: feature_169, dtype: int8}, {name: feature_170, dtype: float64},
    {name: feature_171, dtype: float16}, {name: feature_172, dtype: int8}, {name: feature_173, dtype: float64},
    {name: feature_174, dtype: int8}, {name: feature_175, dtype: int8}, {name: feature_176, dtype: int8},
    {name: feature_177, dtype: int8}, {name: feature_178, dtype: float16}, {name: feature_179, dtype: float16},
    {name: feature_180, dtype: int8}, {name: feature_181, dtype: float64}, {name: feature_182, dtype: float64},
    {name: feature_183, dtype: float64}, {name: feature_184, dtype: float16}, {name: feature_185, dtype: float64},
    {name: feature_186, dtype: int8}, {name: feature_187, dtype: int8}, {name: feature_188, dtype: float16},
    {name: feature_189, dtype: float32}, {name: feature_190, dtype: float64}, {name: feature_191, dtype: int8},
    {name: feature_192, dtype: float64}, {name: feature_193, dtype: float32}, {name: feature_194, dtype: float64},
    {name: feature_195, dtype: float32}, {name: feature_196, dtype: float32}, {name: feature_197, dtype: float64},
    {name: feature_198, dtype: float64}, {name: feature_199, dtype: float16}]
_dlrm: &dlrm
  <<: [*dlrm_data, *v3]
  dataset.parquet.row_group_size: 6144
  reader.prefetch_size: 2
  reader.read_threads: 4
  train.epochs: 1
  metric.au: 70%
dlrm_datagen: {<<: [*dlrm_data, *generation], dataset.parquet.row_group_size: 8192}
dlrm_b200: {<<: *dlrm, reader.batch_size: 12288, train.computation_time: 0.000375}
dlrm_mi355: {<<: *dlrm, reader.batch_size: 18432, train.computation_time: 0.0005625}

# trainmark's own presets follow. docs/reference/workloads.md says where their values come from.
_own: &own {<<: *pytorch, reader.file_shuffle: seed, reader.sample_shuffle: seed, train.epochs: 1, metric.au: 90%}
llm_tokens:
  <<: *own
  model.name: llm_tokens
  dataset.data_folder: data/llm_tokens
  dataset.format: megatron
  dataset.num_files_train: 16
  dataset.num_samples_per_file: 65536
  dataset.record_dims: [8192]
  dataset.record_element_type: int32
  reader.batch_size: 1
  reader.read_threads: 2
  train.computation_time: 1.0
  train.total_training_steps: 500
image_text:
  <<: *own
  model.name: image_text
  dataset.data_folder: data/image_text
  dataset.format: webdataset
  dataset.num_files_train: 512
  dataset.num_samples_per_file: 10000
  dataset.record_length_bytes: 25600
  reader.batch_size: 256
  reader.read_threads: 4
  reader.shuffle_size: 5000
  train.computation_time: 0.25
