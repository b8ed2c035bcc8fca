"""When to save: the schedule, signals, SLURM's time limit and the memory monitor."""
