"""The HTTP service: routes, and the job, blob and tuning stores."""
