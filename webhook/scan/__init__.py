"""Why each accelerator node is still up: pure rules over what a cluster holds."""
