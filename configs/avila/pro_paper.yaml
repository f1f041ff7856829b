# Algorithm 2, with Table 1 of the smoothed PRO paper, whose radii run from 0 to 0.3. This is a job for GPUs.
objective:
  class_path: SmoothedPRO
  init_args:
    ball: {radius: 0.05, p: .inf}
    temperature: 1e-4
    sampler:
      class_path: Uniform
      init_args: {n: 150000, fresh: false}  # the paper's section 6.3 says 500000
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
