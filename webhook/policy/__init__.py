"""Accelerators, pools and the operator's settings, prepared once for quick decisions."""
