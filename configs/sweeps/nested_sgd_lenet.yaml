# Nested-SGD against ERM, under attack and under noise. Both get the same step size; the authors give ERM a smaller one.
config: ../mnist/lenet.yaml
out: runs/nested-sgd-lenet
cases:
  - set: {objective: ERM}
  - {}
seeds: 5
