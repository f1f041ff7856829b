# CPU ranks, joined by gloo; pass --num_processes for more than 2.
# accelerate launch --config_file launch/cpu.yaml -m dist_dro train --sample_shards 2 ...
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU  # only this starts several processes without MPI: MULTI_CPU silently starts one
gpu_ids: '-1,-1'  # hides any GPUs; accelerate insists on two entries
num_machines: 1
num_processes: 2
main_process_port: 0  # any free port
mixed_precision: 'no'
use_cpu: false
