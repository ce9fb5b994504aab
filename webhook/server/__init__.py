"""The HTTP server: AdmissionReviews in and out, the dry run, metrics and the process's life cycle."""
