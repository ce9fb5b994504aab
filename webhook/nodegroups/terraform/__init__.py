"""Node groups in the output of `terraform show -json`. Start at `groups.terraform_groups`."""
