# paper_temperature.yaml, cut down to about 10 minutes of one core.
config: ../avila/pro_fast.yaml
out: runs/small-temperature
set:
  epochs: 12
  scheduler.T_max: 12
  objective.sampler: Uniform
  objective.sampler.fresh: false
  evaluation: {rows: 1000, samples: 3000, robust_loss: true, attacks: []}
grid:
  objective.temperature: [1e-4, 0.1, 10]
  objective.sampler.n: [2, 8, 64]
seeds: 2
