"""What a rank's interpreter runs as it starts."""
