"""Talking to the API server. Nothing else imports the `kubernetes` client."""
