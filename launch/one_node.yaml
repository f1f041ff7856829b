# One rank for each GPU; pass --num_processes if the node does not have 8.
# accelerate launch --config_file launch/one_node.yaml -m dist_dro train --sample_shards 8 ...
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
main_process_port: 0  # any free port
mixed_precision: 'no'
use_cpu: false
