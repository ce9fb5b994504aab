"""From a pod to a verdict and a patch, with no I/O, clock or framework. Start reading at `engine.decide`.

The modules that a pod passes through, in order:

- `view` reads the pod as its author wrote it, and `demand` says which devices it requests.
- A pod that requests one goes to `accelerate`, which uses `models`, `steering`, `efa` and `packing`.
- Any other pod goes to `exemptions` and `guard`. A stray is then denied, or handed to `redirect` or `fencing`.
- `plan` turns the outcome into a JSON Patch, and `record` defines the annotations that note the changes.

`existing` applies the same steps to pods that exist already.
"""
