"""Gathers what the rules find in a cluster into one report. Start at `build_report` in `report.py`."""
