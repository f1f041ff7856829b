data:
  class_path: dist_dro.Diabetes
model:
  class_path: dist_dro.MLP
  init_args:
    hidden:
    - 4
    activation: elu
objective:
  class_path: dist_dro.Adversarial
  init_args:
    ball:
      radius: 0.1
      p: .inf
      bounds: null
    steps: 2
    step_size: null
    random_start: false
    solver: null
optimizer:
  class_path: torch.optim.Adam
  init_args:
    lr: 0.01
    betas:
    - 0.9
    - 0.999
    eps: 1.0e-08
    weight_decay: 0.0
    amsgrad: false
    foreach: null
    maximize: false
    capturable: false
    differentiable: false
    fused: null
    decoupled_weight_decay: false
scheduler:
  class_path: torch.optim.lr_scheduler.StepLR
  init_args:
    step_size: 2
    gamma: 0.1
    last_epoch: -1
scheduler_interval: epoch
epochs: 3
batch_size: 100
gradient_accumulation_steps: 1
parameter_set: null
iterate: last
validation: 0.0
seed: 0
dtype: float32
mixed_precision: 'no'
drop_tolerance: 1.0e-06
max_replayed: null
evaluation:
  steps: 40
  samples: 5
  robust_loss: false
  attacks: null
  shifts: []
  ball: null
  rows: null
  lipschitz: false
out: null
sample_shards: 1
chunk_size: null
log_every: 10
checkpoint_minutes: 0.0
