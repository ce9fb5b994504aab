"""The scan, running all the time: metrics, Events and, when asked, eviction. Start at `turn.Monitor`."""
