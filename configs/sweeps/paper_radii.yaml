# Figures 2 to 6 of the smoothed PRO paper, at its size. Fill in your cluster's values first.
out: runs/paper-radii
set: {evaluation.samples: 500000, evaluation.lipschitz: true}
cases:
  - config: ../avila/erm.yaml
    grid: {evaluation.ball.radius: &radii [0.05, 0.1, 0.15, 0.2, 0.25, 0.3]}
  - config: ../avila/pgd.yaml
    grid: {objective.ball.radius: *radii}
  - config: ../avila/pro_paper.yaml
    set: {objective.sampler.n: 500000}
    grid: {objective.ball.radius: *radii}
seeds: 50
slurm:
  # partition: PARTITION
  # account: ACCOUNT
  # setup: [module load cuda]
  time: 12:00:00
  gpus: 1
  max_concurrent: 40
