# Figure 1 of the smoothed PRO paper: the robust loss over tau and N. The paper's text gives no grid, so this one is ours.
config: ../avila/pro_paper.yaml
out: runs/paper-temperature
set: {evaluation.samples: 1000000, evaluation.robust_loss: true}
grid:
  objective.temperature: [1e-4, 1e-3, 1e-2, 0.1, 1, 10]
  objective.sampler.n: [10, 100, 1000, 10000, 150000, 500000]
seeds: 5
slurm:
  # partition: PARTITION
  # account: ACCOUNT
  # setup: [module load cuda]
  time: 12:00:00
  gpus: 1
  max_concurrent: 40
