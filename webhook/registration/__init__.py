"""What the server keeps up in the cluster: the fields of its registrations that follow from the policy."""
