"""The dry run: from the files that people have to the pods that a cluster would see, and their verdicts."""
