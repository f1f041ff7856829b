# The settings of the Nested-SGD authors' logistic regression. They apply them to ResNet features of CIFAR-10, and this
# file to pixels.
data:
  class_path: MNIST
  init_args: {path: data/mnist}
model:
  class_path: MLP
  init_args: {hidden: []}
objective:
  class_path: SinkhornDRO
  init_args:
    penalty: 0.8
    epsilon: 1.0
    sampler:
      class_path: Gaussian
      init_args: {n: 2, std: 0.2}
    divergence: ChiSquare
    cost: {p: 2, power: 1}
    inner:
      class_path: NestedSGD
      init_args: {steps: 5, samples: 2}
optimizer:
  class_path: SGD
  init_args: {lr: 0.08}
epochs: 8
batch_size: 64
evaluation:
  ball: {radius: 0.02}
  rows: 1000
  samples: 100
  shifts: [0.25, 0.5]
