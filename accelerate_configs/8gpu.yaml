# Without a mixed_precision line, a run takes the fastest precision that the hardware supports.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
gpu_ids: '0,1,2,3,4,5,6,7'
main_process_port: 0
