# Sinkhorn DRO with Nested-SGD, with the authors' divergence and cost. It is tested at radius 0.05.
objective:
  class_path: SinkhornDRO
  init_args:
    penalty: 0.8
    epsilon: 1.0
    sampler:  # nu, and the outer gradient's samples
      class_path: Gaussian
      init_args: {n: 16, std: 0.05}
    divergence: ChiSquare
    cost:
      class_path: NormCost
      init_args: {p: 2, power: 1}
    inner:  # or: Exact
      class_path: NestedSGD
      init_args: {steps: 5, samples: 8}
data: Avila  # downloaded and cached, unless you pass --data.path FOLDER
model: MLP  # 8-200-200-12, ELU
optimizer:
  class_path: Adam
  init_args: {lr: 0.01}
scheduler:
  class_path: CosineAnnealingLR
  init_args: {T_max: 60}  # keep it equal to the epochs
epochs: 60
batch_size: 100
