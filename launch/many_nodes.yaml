# Run on every node, with its number from 0 and the address of node 0. num_processes counts all nodes' GPUs.
# accelerate launch --config_file launch/many_nodes.yaml --machine_rank 0 --main_process_ip HOST -m dist_dro train ...
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: 'no'
use_cpu: false
