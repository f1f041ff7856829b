# The Nested-SGD authors' LeNet experiment. Our rows are standardised, and theirs span -1 to 1, so on MNIST one of their
# units is 1.62 of ours: their sigma 0.15, lambda 0.5, eps 0.8 and radius 0.05 are converted here.
data:
  class_path: MNIST
  init_args: {path: data/mnist}
model: LeNet
objective:
  class_path: SinkhornDRO
  init_args:
    penalty: 0.309
    epsilon: 1.3
    sampler:
      class_path: Gaussian
      init_args: {n: 4, std: 0.243}
    divergence: ChiSquare
    cost: {p: 2, power: 1}
    inner:
      class_path: NestedSGD
      init_args: {steps: 10, samples: 4}
optimizer:
  class_path: SGD
  init_args: {lr: 0.005}
epochs: 10
batch_size: 128
evaluation:
  ball: {radius: 0.081}
  rows: 1000
  samples: 100
  shifts: [0.25, 0.5]
