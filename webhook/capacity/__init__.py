"""Can this pod run in this place? Start at `fit.fit`; `discovery.discover` finds the places."""
