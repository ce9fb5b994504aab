"""Undoes what admission got wrong, for pods that wait for a node. docs/rescue.md describes it."""
