"""`recplug.profile`: measure.py takes the figures, advice.py draws conclusions, and profile.py shows both."""
