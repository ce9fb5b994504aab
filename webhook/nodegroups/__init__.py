"""`accelgate pools`: from the files that describe node groups to a policy."""
