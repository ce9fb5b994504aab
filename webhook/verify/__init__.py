"""Whether the API server really calls the installed webhook, which failurePolicy: Ignore hides."""
