"""Programs: agents of the user's that talk to the policy through the gateway."""
