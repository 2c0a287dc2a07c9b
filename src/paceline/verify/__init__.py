"""What `paceline verify` records inside a script, and how it compares two records."""
