"""The Celery worker, which claims jobs and supervises the compiler."""
