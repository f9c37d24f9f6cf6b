"""Starts the ranks of a command, or joins those that a launcher started, and explains their failures."""
