"""Having batches read by worker processes, or by the loop's own."""
