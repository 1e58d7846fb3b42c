"""`gemmlab submit`: one run on each Slurm node."""
