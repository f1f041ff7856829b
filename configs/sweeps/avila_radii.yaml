# PGD and smoothed PRO over the paper's radii, as a SLURM array. Fill in your cluster's values first.
out: runs/avila-radii
grid:
  config: [../avila/pgd.yaml, ../avila/pro_fast.yaml]
  objective.ball.radius: [0.05, 0.1, 0.15, 0.2, 0.25, 0.3]
seeds: 50
slurm:
  # partition: PARTITION
  # account: ACCOUNT
  # setup: [module load cuda]
  time: 8:00:00
  cpus_per_task: 1
  runs_per_job: 5
  max_concurrent: 40
