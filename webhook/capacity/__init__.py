"""What nodes a cluster has or can get, and whether a pod can run on them.

Start at `fit.fit`, which holds a pod's `Needs` against a node or a `NodeTemplate`. `discovery.discover` finds the node
templates and the pools among a cluster's NodePools and Nodes. `index.ShapeIndex` answers quickly for all pools at once.
`instances` and `accelerators` are the tables of hardware that the rest reads.
"""
