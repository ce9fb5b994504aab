"""Finds the installed accelgate, reads its policy, and probes it."""
