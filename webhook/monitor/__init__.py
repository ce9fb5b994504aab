"""The scan over time: metrics, Events, and the eviction of strays.

`run` is the process, and calls `cycle.Monitor` at each interval. A cycle scans what `watching` has collected, and
counts the dollars. `blockers` then says which nodes eviction would free, and `evictor` evicts one stray from such a
node, after the `last_checks` against the API server.
"""
