# Shards the decoder layers over the GPUs. Choose others with --gpu_ids.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
num_machines: 1
num_processes: 2
gpu_ids: '0,1'
main_process_port: 0
