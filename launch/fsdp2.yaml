# FSDP2, one rank for each GPU.
# accelerate launch --config_file launch/fsdp2.yaml --num_processes 8 -m dist_dro train --sample_shards 8 ...
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
  fsdp_auto_wrap_policy: NO_WRAP  # the weights are gathered once for a step, so finer units gain nothing
  fsdp_cpu_ram_efficient_loading: false
num_machines: 1
num_processes: 8
rdzv_backend: static
same_network: true
mixed_precision: 'no'
use_cpu: false
