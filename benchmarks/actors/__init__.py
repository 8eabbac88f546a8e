"""The workloads on actors."""
