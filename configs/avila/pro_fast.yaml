# Smoothed PRO with adaptive sampling: about two minutes on one core. Tuned with --validation 0.2.
# At radius 0.3 a shorter run is better: --epochs 60 --scheduler.T_max 60 --optimizer.lr 0.01
objective:
  class_path: SmoothedPRO
  init_args:
    ball: {radius: 0.05, p: .inf}
    temperature: 1e-4
    sampler:
      class_path: Adaptive
      init_args: {budget: 16}
data: Avila  # downloaded and cached, unless you pass --data.path FOLDER
model: MLP  # 8-200-200-12, ELU
optimizer:
  class_path: Adam
  init_args: {lr: 0.02, betas: [0.9, 0.99], fused: true}
scheduler:
  class_path: CosineAnnealingLR
  init_args: {T_max: 240}  # keep it equal to the epochs
epochs: 240
batch_size: 400
