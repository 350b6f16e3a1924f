# Without a mixed_precision line, a run takes the fastest precision that the hardware supports.
compute_environment: LOCAL_MACHINE
distributed_type: 'NO'
num_machines: 1
num_processes: 1
gpu_ids: '0'
main_process_port: 0
