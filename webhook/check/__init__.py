"""Checks that change nothing: of manifests (`report`), of a cluster (`live`), and of the install (`verify`)."""
