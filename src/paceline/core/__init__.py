"""Errors, checks, nested batches, random generators and pickling. Nothing here knows of a job."""
