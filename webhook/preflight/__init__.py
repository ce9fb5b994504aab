"""`check --live`: what `enforce` would do to the workloads that a cluster has. Start at `report.preflight`."""
