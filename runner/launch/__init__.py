"""Starts several processes as the ranks of one job, on this machine or under Slurm."""
