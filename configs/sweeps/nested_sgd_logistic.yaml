# Nested-SGD against ERM, under attack and under noise. Both get the same step size; the authors give ERM a smaller one.
config: ../mnist/logistic.yaml
out: runs/nested-sgd-logistic
cases:
  - set: {objective: ERM}
  - {}
seeds: 5
