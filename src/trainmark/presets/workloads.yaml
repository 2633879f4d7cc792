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
