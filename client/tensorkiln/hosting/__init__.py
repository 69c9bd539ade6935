"""What the service, the worker and the commands share as processes."""
