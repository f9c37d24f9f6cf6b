"""Moving blocks of rows between ranks."""
