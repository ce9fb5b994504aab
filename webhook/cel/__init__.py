"""The policy in CEL, for what the API server decides without calling the webhook."""
