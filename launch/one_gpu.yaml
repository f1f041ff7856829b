# accelerate launch --config_file launch/one_gpu.yaml -m dist_dro train ...
compute_environment: LOCAL_MACHINE
distributed_type: 'NO'
num_machines: 1
num_processes: 1
mixed_precision: 'no'
use_cpu: false
