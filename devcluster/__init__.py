"""A real Kubernetes control plane on loopback, for the tests, the demo and the benchmarks."""

from pathlib import Path

ROOT = Path(__file__).parent.parent
