"""Command implementations: papermill, HTML export, terminal output and Slurm."""
