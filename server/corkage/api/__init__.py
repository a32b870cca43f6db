"""The protocols: thin edges that decode a call, hand it to the service, and encode what comes back."""
