# Without a mixed_precision line, a run takes the fastest precision that the hardware supports.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 4
gpu_ids: '0,1,2,3'
main_process_port: 0
