"""A cluster's nodes, pods and autoscaler records, from a dump, a list or a watch."""
