# Plain training with the recipe of the paper's own program, which differs from its Table 1 (erm.yaml).
objective: ERM
data: Avila  # downloaded and cached, unless you pass --data.path FOLDER
model: MLP  # 8-200-200-12, ELU as in the paper; the program has --model.activation relu
optimizer:
  class_path: SGD
  init_args: {lr: 0.2}
scheduler:
  class_path: StepLR
  init_args: {step_size: 50000, gamma: 0.1}
scheduler_interval: step
epochs: 1500
batch_size: 100
