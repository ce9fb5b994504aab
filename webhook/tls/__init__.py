"""The serving certificate: issued from a CA that the replicas share, or read from files."""
