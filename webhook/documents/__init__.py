"""Bytes to plain data: the one place that reads users' YAML and JSON."""
