"""From NodePools, Nodes and other node groups to pools. Start at `inventory.discover`."""
