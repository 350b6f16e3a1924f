# Two machines with eight GPUs each; num_processes counts all of them.
# Give each machine --machine_rank and --main_process_ip, as scripts/slurm.sbatch does.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
gpu_ids: all
main_process_port: 29500
rdzv_backend: static
same_network: true
