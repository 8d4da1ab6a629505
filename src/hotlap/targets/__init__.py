"""From a TARGET argument to a workload."""
