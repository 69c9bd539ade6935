"""What the client, the service and the compiler exchange and store: its models and formats."""
