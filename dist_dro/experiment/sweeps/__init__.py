"""Many runs from one file, on this machine or as SLURM arrays. Only validation imports torch."""
