# Plain training, with Table 1 of the smoothed PRO paper. It is tested at radius 0.05.
objective: ERM
data: Avila  # downloaded and cached, unless you pass --data.path FOLDER
model: MLP  # 8-200-200-12, ELU
optimizer:
  class_path: SGD
  init_args: {lr: 0.01}
scheduler:
  class_path: StepLR
  init_args: {step_size: 300, gamma: 0.1}
epochs: 1500
batch_size: 100
